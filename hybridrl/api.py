"""Training from a script or a notebook. Each function fills in a config, and runs the command line's trainer."""

import functools
import json
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from hybridrl.checkpoint.export import choose_checkpoint, export_model, has_weights
from hybridrl.config import Config, ConfigError, load_config
from hybridrl.config.commands.supervised import DPOConfig, RMConfig, SFTConfig
from hybridrl.config.fields import flatten
from hybridrl.reward.in_process import RewardFunctions
from hybridrl.trainer import inputs
from hybridrl.trainer.callbacks import Callback
from hybridrl.trainer.loop import Trainer
from hybridrl.trainer.ppo import PPOTrainer
from hybridrl.trainer.preflight import check_names
from hybridrl.trainer.supervised import DPOTrainer, RMTrainer, SFTTrainer

Settings = Mapping[str, Any] | Sequence[str]
_MODEL = "actor_rollout_ref.model"
# The command line has verl's defaults, which are PPO on a cluster.
_SMALL_RUN = {"data.train_batch_size": 8, "trainer.total_epochs": 1}
_GRPO = {
    "algorithm.adv_estimator": "grpo",
    "actor_rollout_ref.rollout.n": 8,
    "actor_rollout_ref.actor.ppo_mini_batch_size": "${data.train_batch_size}",
}


class Result:
    """What a run has left.

    Attributes:
        metrics: A dictionary for each step, as in `metrics.jsonl`. That of step 0 is the validation before training.
        folder: The run's folder.
    """

    def __init__(self, trainer: Trainer) -> None:
        ran = not trainer.config.trainer.dry_run
        self.folder = trainer.run_folder
        self.metrics: list[dict[str, Any]] = list(trainer.checkpoints.folder.history()) if ran else []
        self._checkpoint = trainer.checkpoints.last if ran else None

    @functools.cached_property
    def model_path(self) -> Path:
        """A Hugging Face folder with the last weights. If the checkpoint holds none, they are exported now."""
        if self._checkpoint is None:
            raise ConfigError("This run has saved no model.")
        if has_weights(saved := self._checkpoint / "actor" / "huggingface"):
            return saved
        exported = self.folder / f"model-{self._checkpoint.name}-{uuid.uuid4().hex[:8]}"
        export_model(choose_checkpoint(str(self._checkpoint)), exported)
        return exported

    def load_model(self, **arguments: Any) -> Any:
        """The trained model, by `from_pretrained` with these arguments."""
        name = json.loads((self.model_path / "config.json").read_bytes())["architectures"][0]
        kind: Any = getattr(transformers, name, transformers.AutoModelForCausalLM)
        return kind.from_pretrained(self.model_path, **arguments)


def train(
    model: Any = None,
    train_dataset: Any = None,
    *,
    eval_dataset: Any = None,
    tokenizer: Any = None,
    reward_funcs: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    reward_weights: Sequence[float] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    callbacks: Iterable[Callback] = (),
    config: Settings = (),
) -> Result:
    """Train by reinforcement learning: GRPO, unless `config` says otherwise.

    Args:
        model: A name on the hub, a folder, or a transformers model, which is left as it is.
        train_dataset: One or more paths, a `datasets.Dataset`, a DataFrame, or a list of rows.
        eval_dataset: The same, or a dictionary of them by name.
        tokenizer: A name, a folder or an object; unset, the model's.
        reward_funcs: Functions with verl's signature or TRL's; unset, the config says what scores.
        reward_weights: Their factors in the sum.
        tools: Typed functions that the model may call.
        callbacks: Each gets an `Event` after every step, validation and save, and may return True to stop the run.
        config: Keys of the command line, dotted or nested.
    """
    listed: list[Any]
    listed = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else list(filter(None, [reward_funcs]))
    functions = RewardFunctions(listed, reward_weights) if listed or reward_weights is not None else None
    defaults = _GRPO | ({"reward.rule_weight": 1.0} if functions else {})
    defaults |= {"actor_rollout_ref.rollout.multi_turn.enable": True} if tools else {}
    if not all(map(callable, tools)):
        raise ConfigError("tools takes functions. Name other tools in rollout.multi_turn.tool_config_path.")

    def make(loaded: Config) -> Trainer:
        reward = loaded.reward
        if functions and (reward.custom_reward_function.path or reward.reward_manager.name not in ("naive", "batch")):
            raise ConfigError("reward_funcs would replace the config's reward function or manager. Give only one.")
        trainer = PPOTrainer(loaded)
        trainer.reward_functions, trainer.tools = functions, list(tools)
        return trainer

    return _fit(make, Config, defaults, model, train_dataset, eval_dataset, tokenizer, callbacks, config)


def _supervised(name: str, make: Callable[[Any], Trainer], schema: type[Config], summary: str) -> Callable[..., Result]:
    def fit(
        model: Any = None,
        train_dataset: Any = None,
        *,
        eval_dataset: Any = None,
        tokenizer: Any = None,
        callbacks: Iterable[Callback] = (),
        config: Settings = (),
    ) -> Result:
        return _fit(make, schema, {}, model, train_dataset, eval_dataset, tokenizer, callbacks, config)

    fit.__name__, fit.__qualname__, fit.__doc__ = name, name, f"{summary} The arguments are those of `train`."
    return fit


sft = _supervised("sft", SFTTrainer, SFTConfig, "Fine-tune on chats, prompts with replies, or plain text.")
dpo = _supervised("dpo", DPOTrainer, DPOConfig, "Train on pairs of a chosen and a rejected reply.")
rm = _supervised("rm", RMTrainer, RMConfig, "Train a reward model on pairs of a chosen and a rejected reply.")


def _fit(
    make: Callable[[Any], Trainer],
    schema: type[Config],
    defaults: Mapping[str, Any],
    model: Any,
    train_dataset: Any,
    eval_dataset: Any,
    tokenizer: Any,
    callbacks: Iterable[Callback],
    settings: Settings,
) -> Result:
    if isinstance(settings, str | Path):
        raise ConfigError('config takes a dictionary or a list of overrides. For a file, give ["--config-name", FILE].')
    if not all(map(callable, callbacks := [callbacks] if callable(callbacks) else list(callbacks or ()))):
        raise ConfigError("callbacks takes functions of one argument, the event.")
    held_out = eval_dataset if isinstance(eval_dataset, Mapping) else {}
    datasets = {"data.train_files": train_dataset, "data.val_files": None if held_out else eval_dataset}
    datasets |= {f"data.val_sets.{name}": rows for name, rows in held_out.items()}
    given = datasets | {f"{_MODEL}.path": model, f"{_MODEL}.tokenizer_path": tokenizer}
    given = {key: value for key, value in given.items() if value is not None}
    # A new name, since two calls in a notebook are two runs. One that is given a name resumes.
    name = {"trainer.experiment_name": f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"}
    small = _SMALL_RUN if train_dataset is not None else {}

    def load(paths: Mapping[str, Any]) -> Config:
        config = load_config(settings or (), files=[{**small, **defaults, **name, **paths}], schema=schema)
        for key in (key for key, value in flatten(paths) if config.loaded.get(key, value) not in (value, [value])):
            raise ConfigError(f"{key} is given twice: as an argument, and in config.")
        return config

    # First with stand-ins, so that a mistyped key costs no copy of a model.
    folder = Path(load(dict.fromkeys(given, "given")).trainer.default_local_dir).expanduser().resolve() / "inputs"
    paths = {key: inputs.dataset_files(rows, key, folder) for key, rows in datasets.items() if rows is not None}
    paths |= {f"{_MODEL}.{key}": path for key, path in inputs.model_paths(model, tokenizer, folder).items()}
    if not (config := load(paths)).trainer.dry_run:
        check_names(config)
    trainer = make(config)
    trainer.callbacks += callbacks
    trainer.fit()
    return Result(trainer)
