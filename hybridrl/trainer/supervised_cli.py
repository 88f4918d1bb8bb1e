"""The command line of the supervised trainers, which verl's users start through `torchrun`."""

import os
import re
import sys

from hybridrl.trainer.cli import run

_SHARED = """
  model.path=Qwen/Qwen2.5-0.5B-Instruct model.lora_rank=16 optim.lr=1e-4
  data.train_batch_size=32 data.max_length=2048 trainer.total_epochs=1
  trainer.n_gpus_per_node=2 trainer.default_local_dir=runs/first

  --keys   list every key with its default and meaning"""
_USAGE = {
    "SFT": """\
Fine-tune a language model on chats, prompts with replies, or plain text.

usage: {command} [--config-path DIR] [--config-name FILE] key=value ...

  data.train_files=train.jsonl data.val_files=test.jsonl
  data.prompt_key=question data.response_key=answer""",
    "DPO": """\
Train a language model on pairs of a chosen and a rejected reply.

usage: {command} [--config-path DIR] [--config-name FILE] key=value ...

  data.train_files=pairs.jsonl data.val_files=test.jsonl
  dpo.beta=0.1 data.text_pairs=chat""",
}
_OF_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def main(method: str, variant: str = "") -> None:
    """`method` is SFT or DPO. `variant` picks a config with other defaults."""
    argv = sys.argv[1:]
    if "TORCHELASTIC_RUN_ID" in os.environ:  # One process drives, and starts as many workers as torchrun did.
        if os.environ["LOCAL_RANK"] != "0":
            return
        if (workers := os.environ["LOCAL_WORLD_SIZE"]) != os.environ["WORLD_SIZE"]:
            sys.exit(
                "error: for several nodes, start this once, without torchrun, and set trainer.ray_address, "
                "trainer.nnodes and trainer.n_gpus_per_node."
            )
        argv = [*argv, f"trainer.n_gpus_per_node={workers}"]
        for name in list(filter(_OF_TORCHRUN.fullmatch, os.environ)):
            del os.environ[name]
    trainer = f"hybridrl.trainer.supervised.{method}Trainer"
    schema = f"hybridrl.config.supervised.{variant}{method}Config"
    run(trainer, schema=schema, argv=argv, usage=_USAGE[method] + _SHARED)
