"""The command line of the supervised trainers, which verl's users start through `torchrun`."""

import os
import re
import sys
from typing import Any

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
    """The schema is `config.supervised`'s `<variant><method>Config`. It is loaded late, to keep `--help` quick."""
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
    if {"-h", "--help"} & set(argv):
        return run(argv=argv, usage=_USAGE[method] + _SHARED)
    from hybridrl.config import supervised

    def trainer(config: Any) -> Any:  # A mistyped key does not wait for the back ends.
        from hybridrl.trainer.supervised import DPOTrainer, SFTTrainer

        return {"SFT": SFTTrainer, "DPO": DPOTrainer}[method](config)

    run(trainer, schema=getattr(supervised, f"{variant}{method}Config"), argv=argv)  # type: ignore[arg-type]
