"""`main_sft` with the defaults of the older `verl.trainer.fsdp_sft_trainer`."""

from hybridrl.trainer.supervised_cli import main

if __name__ == "__main__":
    main("SFT", "OlderVerl")
