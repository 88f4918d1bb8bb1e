"""A run's training and validation prompts."""

from typing import Any

from hybridrl import redaction
from hybridrl.config import Config
from hybridrl.data import PromptDataset, PromptSampler
from hybridrl.errors import ConfigError, did_you_mean
from hybridrl.trainer.checkpoints.inputs import data_identity
from hybridrl.workers.base import processor_of


class Prompts:
    def __init__(self, config: Config, tokenizer: Any, saved: dict[str, Any] | None = None, **options: Any) -> None:
        """`saved` is the `identity` in the checkpoint that the run resumes. `options` are those of `PromptDataset`."""
        data, seed = config.data, config.trainer.seed
        self.source = redaction.hide(", ".join(data.train_files))
        options["processor"] = processor_of(config)
        self.train = PromptDataset(data.train_files, tokenizer, data, split="train", seed=seed, **options)
        self.val_sets = {
            name: PromptDataset(files, tokenizer, data, split="val", seed=seed, **options)
            for name, files in data.validation.items()
        }
        self.val = next(iter(self.val_sets.values()), None)
        self.sampler = PromptSampler(
            len(self.train),
            data.gen_batch_size or data.train_batch_size,
            shuffle=data.shuffle,
            seed=seed if data.seed is None else data.seed,
            dropped=self.train.dropped,
        )
        self._sets = {"training": self.train} | {
            name or "validation": dataset for name, dataset in self.val_sets.items()
        }
        self.sources = {source for dataset in self._sets.values() for source in dataset.sources}
        self.scored_sources = {source for dataset in self._sets.values() for source in dataset.scored_sources}
        for name in config.actor_rollout_ref.rollout.task_sets.keys() - self.sources:
            raise ConfigError(
                f"rollout.task_sets: no row has the data source {name!r}.{did_you_mean(name, self.sources)}"
            )
        self.longest = max(dataset.longest_prompt for dataset in self._sets.values())

    def identity(self) -> dict[str, Any]:
        return data_identity(self.train)

    def __str__(self) -> str:
        return ", ".join(
            f"{len(dataset)} {kind} prompts" + (f" ({dataset.dropped} more were too long)" if dataset.dropped else "")
            for kind, dataset in self._sets.items()
        )
