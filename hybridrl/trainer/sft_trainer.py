"""`main_sft` with the defaults of `verl.trainer.sft_trainer`."""

from hybridrl.trainer.supervised_cli import main

if __name__ == "__main__":
    main("SFT", "Verl")
