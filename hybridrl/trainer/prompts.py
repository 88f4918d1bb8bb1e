"""A run's training and validation prompts."""

from typing import Any

from hybridrl.config import Config
from hybridrl.data import PromptDataset, PromptSampler
from hybridrl.errors import ConfigError, did_you_mean


class Prompts:
    def __init__(self, config: Config, tokenizer: Any, **options: Any) -> None:
        """`options` are those of `PromptDataset`."""
        data, seed = config.data, config.trainer.seed
        self.train = PromptDataset(data.train_files, tokenizer, data, split="train", seed=seed, **options)
        self.val = (
            PromptDataset(data.val_files, tokenizer, data, split="val", seed=seed, **options)
            if data.val_files
            else None
        )
        self.sampler = PromptSampler(
            len(self.train),
            data.gen_batch_size or data.train_batch_size,
            shuffle=data.shuffle,
            seed=seed if data.seed is None else data.seed,
            dropped=self.train.dropped,
        )
        self._sets = {"training": self.train} | ({"validation": self.val} if self.val else {})
        self.sources = {source for dataset in self._sets.values() for source in dataset.sources}
        self.scored_sources = {source for dataset in self._sets.values() for source in dataset.scored_sources}
        for name in config.actor_rollout_ref.rollout.task_sets.keys() - self.sources:
            raise ConfigError(
                f"rollout.task_sets: no row has the data source {name!r}.{did_you_mean(name, self.sources)}"
            )
        self.longest = max(dataset.longest_prompt for dataset in self._sets.values())

    def __str__(self) -> str:
        return ", ".join(
            f"{len(dataset)} {kind} prompts" + (f" ({dataset.dropped} more were too long)" if dataset.dropped else "")
            for kind, dataset in self._sets.items()
        )
