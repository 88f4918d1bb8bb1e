"""A run's training and validation prompts."""

from collections.abc import Container
from typing import Any

from hybridrl.config import Config
from hybridrl.config.fields import with_values
from hybridrl.config.sections.data import LOOP_SOURCE
from hybridrl.data import PromptDataset, Task
from hybridrl.data.identity import data_identity
from hybridrl.data.readers.table import MadeRows, checksum
from hybridrl.data.sampling.curriculum import make_sampler
from hybridrl.errors import ConfigError, did_you_mean
from hybridrl.runtime import redaction
from hybridrl.workers.base import processor_of


class Prompts:
    def __init__(self, config: Config, tokenizer: Any, **options: Any) -> None:
        """`options` are those of `PromptDataset`."""
        data, seed = config.data, config.trainer.seed
        self._data, self.source = data, redaction.hide(", ".join(data.train_files))
        options |= {"processor": processor_of(config), "made": _made_by_loops(config)}
        self._tokenizer, self._options = tokenizer, options
        self.train = PromptDataset(
            data.train_files, tokenizer, data, split="train", seed=seed, lazy=data.lazy, **options
        )
        self.val_sets = {
            name: PromptDataset(
                files, tokenizer, data, split="val", seed=seed, key=name and f"data.val_sets.{name}", **options
            )
            for name, files in data.validation.items()
        }
        self.sampler = make_sampler(self.train, data, seed)
        datasets = [self.train, *self.val_sets.values()]
        self.sources = {source for dataset in datasets for source in dataset.sources}
        self.scored_sources = {source for dataset in datasets for source in dataset.scored_sources}
        for name in config.actor_rollout_ref.rollout.task_sets.keys() - self.sources:
            raise ConfigError(
                f"rollout.task_sets: no row has the data source {name!r}.{did_you_mean(name, self.sources)}"
            )
        for shared in self.val_sets.keys() & (self.val_sets[None].sources if None in self.val_sets else set()):
            raise ConfigError(f"data.val_sets.{shared} would share its metrics with that source of data.val_files.")
        self.longest = max(dataset.longest_prompt for dataset in datasets)
        self.has_images = any(dataset.has_images for dataset in datasets)

    def tasks_of(self, rows: list[dict[str, Any]]) -> list[Task]:
        """Rows in verl's layout, tokenised as a file's are. Without a data source they have the training set's."""
        plain = {"prompt_key": "prompt", "reward_fn_key": "data_source", "answer_key": None, "val_max_samples": -1}
        only = {"default_source": min(self.train.sources)} if len(self.train.sources) == 1 else {}
        data, name = with_values(self._data, plain | only | {"custom_cls.path": None}), "the prompts of generate"
        options: dict[str, Any] = self._options | {"made": {(name, "val"): rows}}
        dataset = PromptDataset([name], self._tokenizer, data, split="val", seed=0, key=name, **options)
        return [dataset[i] for i in range(len(dataset))]

    def require_ground_truths(self, sources: Container[str]) -> None:
        for dataset in (self.train, *self.val_sets.values()) if self._data.require_ground_truth else ():
            dataset.truths.require(sources)

    def identity(self) -> dict[str, Any]:
        train, data = self.train, self._data
        identity = data_identity(map(train.__getitem__, train.sample()) if train.lazy else train)
        if train.lazy:
            files = [] if data.custom_cls.path else data.train_files
            identity |= {"number of prompts": len(train), "files' checksum": checksum(files, "train")}
        inferred = data.infer_columns and (train.lazy or train.any_inferred)
        return identity | ({"inferred columns": True} if inferred else {})

    def __str__(self) -> str:
        sets = [("training", self.train), *((name or "validation", rows) for name, rows in self.val_sets.items())]
        return ", ".join(describe(dataset, kind) for kind, dataset in sets)


def _made_by_loops(config: Config) -> MadeRows:
    """The loops' arguments are checked here too. A run without loops never imports the agent package."""
    data, agent = config.data, config.actor_rollout_ref.rollout.agent
    wanted = [(entry, "train") for entry in data.train_files]
    wanted += [(entry, "val") for files in data.validation.values() for entry in files]
    wanted = [(entry, split) for entry, split in wanted if entry.startswith(LOOP_SOURCE)]
    if not (wanted or agent.default_agent_loop or agent.loop_args):
        return {}
    from hybridrl.agent.own_tasks import make_tasks

    return make_tasks(config, wanted)


def describe(dataset: PromptDataset, kind: str) -> str:
    notes = [f"{what} from {', '.join(map(repr, sorted(names)))}" for what, names in dataset.inferred.items() if names]
    if dataset.lazy:
        lost = 1 - dataset.usable_share
        notes.append("tokenised as they are sampled" + (f", when about {lost:.1%} will be left out" if lost else ""))
    if dataset.removed.total() > dataset.dropped:
        notes.append(f"left out{' so far' if dataset.lazy else ''}: {dataset.losses}")
    elif dataset.dropped and not dataset.lazy:
        notes.append(f"{dataset.dropped} more were too long")
    return f"{len(dataset)} {kind} prompts" + (f" ({'; '.join(notes)})" if notes else "")
