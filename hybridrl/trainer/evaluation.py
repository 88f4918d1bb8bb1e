"""Evaluation of a file of responses, with a training run's reward and the metrics of its validation."""

import json
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.config.offline import EvaluationConfig
from hybridrl.data import DataError, read_records
from hybridrl.data.errors import column_error
from hybridrl.data.layout import find_column, fold
from hybridrl.data.rows import Row, parse_row
from hybridrl.errors import HybridRLError, did_you_mean
from hybridrl.protocol import DataProto
from hybridrl.reward import REWARD_MANAGERS, RewardError, RewardManager
from hybridrl.trainer.console import say
from hybridrl.trainer.metrics import Metrics
from hybridrl.trainer.validation import Scored, validation_metrics

_RESPONSES_AT_A_TIME = 4096
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]""", re.DOTALL)


class Evaluation:
    def __init__(self, config: EvaluationConfig) -> None:
        self.config = config

    def fit(self) -> None:
        if self.config.notices:
            say(*self.config.notices)
        metrics = dict(sorted(self.measure().items()))
        shown = {name: value for name, value in metrics.items() if value or not name.endswith("/failed")}
        shown = {n: v for n, v in shown.items() if not n.startswith("val-aux") or "/stderr@" in n or "/failed" in n}
        say(*(f"{name:<{max(map(len, shown))}}  {value:.6g}" for name, value in shown.items()))
        if path := self.config.data.output_path:
            try:
                (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
            except OSError as error:
                raise HybridRLError(f"data.output_path: cannot write {path} ({error.strerror}).") from None

    def measure(self) -> Metrics:
        most: dict[str, int] = defaultdict(int)  # The responses to a prompt of each source.
        total = 0
        for row, texts in self._rows():  # A pass of its own, so that a faulty row costs no scoring.
            most[row.data_source], total = max(most[row.data_source], len(texts)), total + len(texts)
        chosen = self.config.reward.reward_manager
        scored: dict[str, list[Scored]] = defaultdict(list)
        with closing(REWARD_MANAGERS.get(chosen.name)(self.config.reward, set(most), **chosen.name_args)) as manager:
            manager.wait_ready()
            for response in self._score(manager):
                scored[response.source].append(response)
        for source in most.keys() - scored.keys():
            raise RewardError(f"No response of the data source {source!r} got a score. Check the reward.")
        metrics: Metrics = {"val-aux/failed": total - sum(map(len, scored.values()))}
        for source, responses in scored.items():
            by_prompt = defaultdict(list)
            for response in responses:
                by_prompt[response.prompt].append(response.score)
            metrics[f"test_score/{source}"] = float(np.mean([np.mean(scores) for scores in by_prompt.values()]))
            metrics |= validation_metrics(responses, most[source])
        return metrics

    def _score(self, manager: RewardManager) -> Iterator[Scored]:
        responses = (
            (number, row, text)
            for number, (row, texts) in enumerate(self._rows())
            for text in texts
            if text is not None
        )
        while chunk := list(islice(responses, _RESPONSES_AT_A_TIME)):
            numbers, rows, texts = zip(*chunk, strict=True)
            columns = {name: [getattr(row, name) for row in rows] for name in ("data_source", "extra_info", "origin")}
            columns |= {"uid": list(map(str, numbers)), "response_text": list(texts)}
            columns["raw_prompt"] = [row.messages for row in rows]
            columns["reward_model"] = [{"ground_truth": row.ground_truth} for row in rows]
            scores, parts = manager(DataProto.from_dict(non_tensors=columns))
            for number, row, score, part in zip(numbers, rows, scores, parts or [{}] * len(rows), strict=True):
                if math.isfinite(score):
                    yield Scored(row.data_source, float(score), part, number)
                elif self.config.reward.on_failure == "raise":
                    raise RewardError(f"{row.origin} got no finite score. Set reward.on_failure=skip to leave it out.")

    def _rows(self) -> Iterator[tuple[Row, list[str | None]]]:
        data = self.config.data
        for origin, record in read_records(data.train_files, "data.path", "val"):
            responses = _responses(record, origin, data.response_key)
            if data.reward_model_key != "reward_model":
                record["reward_model"] = record[_column(record, origin, data.reward_model_key, "data.reward_model_key")]
            # Responses left in a column such as `Output` would be taken for the ground truth.
            spent = set(map(fold, (data.response_key, data.image_key, "videos", "audios")))
            record = {name: value for name, value in record.items() if fold(name) not in spent}
            try:
                row = parse_row(record, origin, data)
            except DataError:
                if self.config.reward.reward_manager.name != "naive":
                    raise
                row = parse_row(record | {data.prompt_key: "-"}, origin, data)  # That manager reads no prompt.
            yield row, responses


def _responses(record: dict[str, Any], origin: str, name: str) -> list[str | None]:
    found = record[_column(record, origin, name, "data.response_key")]
    # That is how CSV and SQL hold a list. In a column of another name, it may be what a model wrote.
    if fold(name) == "responses" and isinstance(found, str) and _LIST_AS_TEXT.fullmatch(found):
        try:
            found = json.loads(found)
        except (ValueError, RecursionError):
            raise column_error(origin, name, "a list in text must be JSON. Or save the file as parquet.") from None
    found = found if isinstance(found, list) else [found]
    if not found or not all(isinstance(response, str | None) for response in found):
        raise column_error(origin, name, f"expected text, or a list of texts, got {reprlib.repr(found)}.")
    return found


def _column(record: dict[str, Any], origin: str, name: str, key: str) -> str:
    """How the row spells it."""
    if (found := find_column(record, name)) is None:
        problem = f"missing. The row has: {', '.join(map(str, record))}.{did_you_mean(name, map(str, record))}"
        raise column_error(origin, name, f"{problem} {key} names the column.")
    return found
