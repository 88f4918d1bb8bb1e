"""`python -m hybridrl.trainer.main_dpo key=value ...`"""

from hybridrl.trainer.supervised_cli import main

if __name__ == "__main__":
    main("DPO")
