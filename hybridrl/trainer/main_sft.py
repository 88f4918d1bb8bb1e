"""`python -m hybridrl.trainer.main_sft key=value ...`"""

from hybridrl.trainer.supervised_cli import main

if __name__ == "__main__":
    main("SFT")
