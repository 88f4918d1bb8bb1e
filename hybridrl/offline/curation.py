"""Curation as a command: what a run would do to its training prompts, done once and saved."""

import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.config.commands.curate import CurateConfig
from hybridrl.data import DataError, PromptDataset, Task
from hybridrl.data.curation.curator import Removal
from hybridrl.data.errors import column_error
from hybridrl.data.layout import look_up
from hybridrl.data.parquet_writer import to_json, write_parquet
from hybridrl.data.sampling.curriculum import apportion, shares_of
from hybridrl.data.sampling.priority import choose, pass_rate, stated_pass_rate
from hybridrl.errors import ConfigError
from hybridrl.offline.evaluation import reward_batch
from hybridrl.reward.start import as_rewards, start_manager
from hybridrl.runtime.console import say
from hybridrl.runtime.files import replacing

_WINDOW = 4096  # Rows that compete with each other. Diversity costs its square.
_PROMPTS_AT_A_TIME = 256
_GENERATED = ("responses", "response_lengths", "response_truncated", "response_messages")


class Curation:
    def __init__(self, config: CurateConfig) -> None:
        self.config, self.data = config, config.data
        self.output = Path(config.data.output_path).expanduser()
        self.log = self.output.with_name(f"{self.output.name}.removed.log")
        self.removed: Counter[str] = Counter()

    def fit(self) -> None:
        say(*self.config.notices)
        if self.output.exists() and not self.data.overwrite:
            raise ConfigError(f"{self.output} exists. Choose another data.output_path, or set data.overwrite=true.")
        try:
            self.output.parent.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack, replacing(self.log) as log, replacing(self.output) as rows:
                with log.open("w") as self._log:
                    dataset = self._read(stack)
                    rates = self._pass_rates(dataset)
                    kept = self._select(dataset, rates)
                self._write(lambda: (self._record(dataset[at], rates[at]) for at in kept), rows)
        except OSError as error:
            raise DataError(f"data.output_path: cannot write {self.output} ({error.strerror or error}).") from None
        say(
            *(f"{what} are from {', '.join(map(repr, sorted(own)))}" for what, own in dataset.inferred.items() if own),
            f"{len(kept) + self.removed.total():>9,} rows read",
            *(f"{count:>9,} {reason}" for reason, count in self.removed.items()),
            f"{len(kept):>9,} kept, in {self.output}",
            f"Each row that went is listed in {self.log}",
        )

    def _remove(self, removal: Removal) -> None:
        self.removed[removal.reason] += 1
        self._log.write(f"{to_json(removal._asdict())}\n")

    def _read(self, stack: ExitStack) -> PromptDataset:
        config, tokenizer, options = self.config, None, dict[str, Any]()
        if config.actor_rollout_ref.model.path:
            from hybridrl.experience.agents import Agents
            from hybridrl.workers.base import processor_of, tokenizer_of

            tokenizer = tokenizer_of(config.actor_rollout_ref.model)
            options = {"plan": Agents(config, tokenizer, stack).plan, "processor": processor_of(config)}
        files, seed = self.data.train_files, config.trainer.seed
        return PromptDataset(files, tokenizer, self.data, split="train", seed=seed, report=self._remove, **options)

    def _pass_rates(self, dataset: PromptDataset) -> np.ndarray:
        options, rates = self.data.curriculum, np.full(len(dataset), np.nan)
        if options.pass_rate_key:
            rates[:] = [stated_pass_rate(task, options) for task in dataset]
            if np.isnan(rates).all():
                raise ConfigError(f"data.curriculum.pass_rate_key: the rows have no {options.pass_rate_key}.")
        if not self.data.response_key:
            return rates
        with closing(start_manager(self.config.reward, dataset.sources)) as manager:
            for start in range(0, len(dataset), _PROMPTS_AT_A_TIME):
                tasks = {at: dataset[at] for at in range(len(dataset))[start : start + _PROMPTS_AT_A_TIME]}
                pairs = [(at, text) for at, task in tasks.items() for text in self._responses(task)]
                rows, scores = [tasks[at] for at, _ in pairs], defaultdict(list)
                if pairs:
                    places, texts = zip(*pairs, strict=True)
                    batch = reward_batch(rows, [task.raw_prompt for task in rows], places, texts)
                    for at, score in zip(places, as_rewards(manager(batch))[0], strict=True):
                        scores[at].append(float(score))
                rates[list(scores)] = [pass_rate(own, options) for own in scores.values()]
        return rates

    def _responses(self, task: Task) -> list[str]:
        key = str(self.data.response_key)
        found = look_up(task.row, key)
        texts = [text for text in found if text is not None] if isinstance(found, list) else [found]
        if not all(isinstance(text, str) for text in texts):
            problem = f"data.response_key expects text, or a list of texts, got {reprlib.repr(found)}."
            raise column_error(task.origin, key, problem)
        return texts

    def _select(self, dataset: PromptDataset, rates: np.ndarray) -> list[int]:
        """Each source's rows are divided into windows at random, and each window gives its part of the best."""
        data, options = self.data, self.data.curriculum
        shares = shares_of(data, dataset.sources)
        if not data.keep:
            return list(range(len(dataset)))
        pools = dataset.positions_by_source() if shares else {"": np.arange(len(dataset))}
        quotas = apportion(shares, data.keep, {}) if shares else {"": min(data.keep, len(dataset))}
        rng = np.random.default_rng(self.config.trainer.seed if data.seed is None else data.seed)
        kept: set[int] = set()
        for name, quota in quotas.items():
            if quota > len(pool := rng.permutation(pools[name])):
                raise DataError(
                    f"data.source_weights gives {name} {quota} of the {data.keep} rows, but it has only {len(pool)}. "
                    "Lower its weight, or data.keep."
                )
            windows = np.array_split(pool, math.ceil(len(pool) / _WINDOW))
            parts = apportion({str(i): len(window) / len(pool) for i, window in enumerate(windows)}, quota, {})
            for window, count in zip(windows, parts.values(), strict=True):
                tasks = [dataset[at] for at in window.tolist()]
                kept.update(window[choose(tasks, rates[window], count, options, options.target_pass_rate)].tolist())
        for at in range(len(dataset)):
            if at not in kept:
                self._remove(Removal(dataset[at].origin, "beyond data.keep"))
        return sorted(kept)

    def _record(self, task: Task, rate: float) -> dict[str, Any]:
        """In verl's layout, with the default names. The other columns of a flat row are in its `extra_info`."""
        data, is_verl = self.data, isinstance(task.row.get("reward_model"), dict)
        spent = {*_GENERATED, data.response_key} if data.response_key else set()
        replaced = {data.prompt_key, data.reward_fn_key, data.agent_key, *spent}
        keeps_all = is_verl or "extra_info" in task.row or not data.infer_columns
        record: dict[str, Any] = {"prompt": task.raw_prompt, "data_source": task.data_source} | {
            name: value
            for name, value in task.row.items()
            if name not in {*replaced, "prompt", "data_source"} and (keeps_all or name == "tools")
        }
        record["reward_model"] = (task.row["reward_model"] if is_verl else {}) | {"ground_truth": task.ground_truth}
        record["extra_info"] = {name: value for name, value in task.extra_info.items() if name not in spent}
        record["extra_info"] |= {} if math.isnan(rate) else {"pass_rate": float(rate)}
        record |= {"agent_name": task.row[data.agent_key]} if data.agent_key in task.row else {}
        return record | ({"images": [{"bytes": image} for image in task.images]} if task.images else {})

    def _write(self, records: Callable[[], Iterable[dict[str, Any]]], path: Path) -> None:
        if self.output.suffix.lower() == ".jsonl":
            with path.open("w") as file:
                file.writelines(f"{to_json(record)}\n" for record in records())
            return
        write_parquet(records, path)
