"""The command line that `main_ppo` and every recipe share."""

import logging
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl import redaction
from hybridrl.errors import HybridRLError

if TYPE_CHECKING:
    from hybridrl.config import Config
    from hybridrl.trainer.base import Trainer

USAGE = """\
Train a language model by reinforcement learning.

usage: {command} [--config-path DIR] [--config-name FILE] [key=value ...]

With no data.train_files it runs the quick start. The keys have verl's names:
  data.train_files=train.parquet data.val_files=test.parquet
  actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct
  algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8
  custom_reward_function.path=reward.py
  trainer.n_gpus_per_node=2 trainer.dry_run=true

  --keys   list every key with its default and meaning"""


def _resolved(kind: type | str) -> Any:
    return pkgutil.resolve_name(":".join(kind.rsplit(".", 1))) if isinstance(kind, str) else kind


def run(
    trainer: "type[Trainer] | str | None" = None,
    *,
    schema: "type[Config] | str | None" = None,
    files: Sequence[str | Path] = (),
    argv: Sequence[str] | None = None,
    usage: str = USAGE,
) -> None:
    """Load the config from `files` and the command line, and train. An explained failure ends in one message.

    A class that is given by its dotted name is imported only when it is needed.
    """
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        module = getattr(sys.modules["__main__"].__spec__, "name", None)
        print(usage.format(command=f"python -m {module}" if module else f"python {sys.argv[0]}"))
        return
    logging.basicConfig(format="%(message)s")
    try:
        from hybridrl.config import Config, load_config
        from hybridrl.config.reference import describe_keys

        if "--keys" in argv:
            print(describe_keys(_resolved(schema or Config)))
            return
        config = load_config(argv, files=files, schema=_resolved(schema or Config))
        _resolved(trainer or "hybridrl.trainer.ppo.PPOTrainer")(config).fit()
    except HybridRLError as error:
        redaction.remember(word.partition("=")[::2] for word in argv)
        sys.exit(f"error: {redaction.hide(str(error))}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
