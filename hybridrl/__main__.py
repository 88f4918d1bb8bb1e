"""The `hybridrl` command. Each subcommand is one of the modules that `python -m` also runs."""

import os
import runpy
import sys
from collections.abc import Sequence

from hybridrl import __version__
from hybridrl.errors import did_you_mean

COMMANDS = {
    "check": ("offline.check", "Check that training works on this machine or cluster, and write a report."),
    "train": ("trainer.main_ppo", "Train by reinforcement learning. With no data, it runs the quick start."),
    "sft": ("trainer.main_sft", "Fine-tune on chats, prompts with replies, or plain text."),
    "dpo": ("trainer.main_dpo", "Train on pairs of a chosen and a rejected reply."),
    "rm": ("trainer.main_rm", "Train a reward model on such pairs."),
    "curate": ("trainer.main_curate", "Clean a set of prompts, and keep the best."),
    "generate": ("trainer.main_generation", "Write a model's responses to a file of prompts."),
    "eval": ("trainer.main_eval", "Score a file of responses."),
    "report": ("trainer.main_report", "Write an HTML page about one or more runs."),
    "export": ("trainer.main_export", "Turn a checkpoint into a Hugging Face model."),
}
USAGE = """\
Reinforcement learning for language models.

usage: hybridrl COMMAND [arguments]

{commands}

  hybridrl check                       what to run first on a new machine
  hybridrl train                       the quick start: a few minutes on a CPU
  hybridrl train data.train_files=train.parquet actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct
  hybridrl train --keys lora           look up keys
  hybridrl COMMAND --help              a command's arguments
  hybridrl --version""".format(commands="\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()))


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name in ("-h", "--help", "help"):
        return print(USAGE)
    if name in ("-V", "--version"):
        return print(f"hybridrl {__version__}")
    if "=" in name or name.startswith(("--config-", "-c", "--keys", "--cfg", "-m", "--multirun")):
        name, arguments = "train", [name, *arguments]
    if name not in COMMANDS:
        sys.exit(f"error: There is no command {name!r}.{did_you_mean(name, COMMANDS)} Choices: {', '.join(COMMANDS)}.")
    if os.getcwd() not in sys.path:  # As under `python -m`, a config may name a module of the working directory.
        sys.path.append(os.getcwd())
    sys.argv = [f"hybridrl {name}", *arguments]
    runpy.run_module(f"hybridrl.{COMMANDS[name][0]}", run_name="__main__")


if __name__ == "__main__":
    main()
