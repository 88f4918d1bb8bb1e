"""The command line that the entry points and every recipe share."""

import contextlib
import errno
import functools
import itertools
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.errors import HybridRLError
from hybridrl.runtime import redaction
from hybridrl.runtime.console import say

if TYPE_CHECKING:
    from hybridrl.config import Config
    from hybridrl.trainer.loop import Trainer

USAGE = """\
Train a language model by reinforcement learning.

usage: {command} [--config-path DIR] [--config-name FILE] [key=value ...]

With no data.train_files it runs the quick start. The keys have verl's names:
  data.train_files=train.parquet data.val_files=test.parquet
  actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct
  algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8
  custom_reward_function.path=reward.py
  trainer.n_gpus_per_node=2 trainer.dry_run=true

  --keys [WORD]   list every key, or those that mention WORD, with its default and meaning
  -m              sweep over keys with several values, such as trainer.seed=1,2
  --cfg job       print the config, and do not train"""
_SUPERVISED_KEYS = """
  model.path=Qwen/Qwen2.5-0.5B-Instruct model.lora_rank=16 optim.lr=1e-4
  data.train_batch_size=32 data.max_length=2048 trainer.total_epochs=1
  trainer.n_gpus_per_node=2 trainer.default_local_dir=runs/first

  --keys   list every key with its default and meaning"""
_SUPERVISED_USAGE = {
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
    "RM": """\
Train a reward model on pairs of a chosen and a rejected reply.

usage: {command} [--config-path DIR] [--config-name FILE] key=value ...

  data.train_files=pairs.jsonl data.val_files=test.jsonl""",
}
_OF_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def command_name() -> str:
    """How this program was started."""
    if sys.argv[0].startswith("hybridrl "):
        return sys.argv[0]
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    return f"python -m {module}" if module else f"python {sys.argv[0]}"


def _show_keys(text: str, words: Sequence[str]) -> None:
    if words:
        entries = re.findall(r"^\S.*(?:\n .*)*", text, re.MULTILINE)
        text = "\n".join(entry for entry in entries if all(word.lower() in entry.lower() for word in words))
    say(text or f"No key mentions {' and '.join(words)}.")


def _resolved(kind: type | str) -> Any:
    return pkgutil.resolve_name(":".join(kind.rsplit(".", 1))) if isinstance(kind, str) else kind


@contextlib.contextmanager
def explained_errors(argv: Sequence[str] = (), *also: type[Exception]) -> Iterator[None]:
    """An explained failure, or one of the kinds in `also`, ends the program in one message without secrets."""
    logging.basicConfig(format="%(message)s")
    explained: tuple[type[Exception], ...] = (HybridRLError, *also)
    try:
        yield
    except explained as error:
        redaction.remember(word.partition("=")[::2] for word in argv)
        sys.exit(f"error: {redaction.hide(str(error))}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) and "No usable temporary directory" not in str(error):
            raise
        sys.exit(f"error: {error}. Make room on that disk; temporary files go where TMPDIR says.")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def run(
    trainer: "type[Trainer] | str | None" = None,
    *,
    schema: "type[Config] | str | None" = None,
    files: Sequence[str | Path] = (),
    argv: Sequence[str] | None = None,
    usage: str = USAGE,
) -> None:
    """Load the config from `files` and the command line, and train. An explained failure ends in one message.

    Args:
        trainer: A subclass of `PPOTrainer`; unset, that class itself. Given as a dotted name, it is imported late.
        schema: A subclass of `Config` with sections of your own.
        files: YAML files that lie under the command line. Later ones win.
        argv: The command line's words; unset, those of this program.
        usage: What `--help` prints.
    """
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        print(usage.format(command=command_name()))
        return
    with explained_errors(argv):
        from hybridrl.config import Config, load_config
        from hybridrl.config.reference import describe_keys

        if "--keys" in argv:
            wanted = itertools.takewhile(re.compile(r"\w[\w.]*").fullmatch, argv[argv.index("--keys") + 1 :])
            _show_keys(describe_keys(_resolved(schema or Config)), list(wanted))
            return
        words, sweeps, shows = _hydra_flags(argv)

        def load(words: Sequence[str]) -> Config:
            return load_config(words, files=files, schema=_resolved(schema or Config))

        if not (sweeps or shows):
            _fit(trainer, load(words))
            return
        from hybridrl.config.loader import to_yaml
        from hybridrl.trainer.sweeps import expand, run_all

        configs = expand(words, load) if sweeps else {"": load(words)}
        if shows:
            print("---\n".join(map(to_yaml, configs.values())), end="")
        else:
            run_all(configs, functools.partial(_fit, trainer))


def _hydra_flags(argv: Sequence[str]) -> tuple[list[str], bool, bool]:
    """The other words, whether to sweep, and whether only to show the config."""
    words, sweeps, shows, given = [], False, False, iter(argv)
    for word in given:
        if word in ("-m", "--multirun"):
            sweeps = True
        elif word.partition("=")[0] in ("--cfg", "-c"):
            if not (shows := (word.partition("=")[2] or next(given, "")) in ("job", "all")):
                raise HybridRLError("To see the config, write --cfg job.")
        elif word != "--resolve":  # What is shown always is.
            words.append(word)
    return words, sweeps, shows


def _fit(trainer: "type[Trainer] | str | None", config: "Config") -> None:
    if (trainer is None or isinstance(trainer, str)) and not config.trainer.dry_run:
        from hybridrl.trainer.preflight import check_names, check_rl_run

        check_names(config)
        if trainer is None:
            check_rl_run(config)
    _resolved(trainer or "hybridrl.trainer.ppo.PPOTrainer")(config).fit()


def run_supervised(method: str, variant: str = "") -> None:
    """`method` is SFT, DPO or RM. `variant` picks a config with other defaults.

    verl's users start these through `torchrun`.
    """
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
    schema = f"hybridrl.config.commands.supervised.{variant}{method}Config"
    run(trainer, schema=schema, argv=argv, usage=_SUPERVISED_USAGE[method] + _SUPERVISED_KEYS)
