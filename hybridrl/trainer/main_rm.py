"""`python -m hybridrl.trainer.main_rm key=value ...`"""

from hybridrl.trainer.cli import run_supervised

if __name__ == "__main__":
    run_supervised("RM")
