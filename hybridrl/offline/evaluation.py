"""Evaluation of a file of responses, with a training run's reward and the metrics of its validation."""

import functools
import json
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.config.commands.offline import EvaluationConfig
from hybridrl.data import DataError, read_records
from hybridrl.data.errors import column_error, file_of
from hybridrl.data.layout import column_names, find_column, fold
from hybridrl.data.rows import Row, Truths, parse_row
from hybridrl.errors import HybridRLError, did_you_mean
from hybridrl.protocol import DataProto
from hybridrl.reward import RewardError, RewardManager
from hybridrl.reward.start import as_rewards, start_manager
from hybridrl.runtime.console import say
from hybridrl.runtime.files import require_replaceable, write_text
from hybridrl.runtime.metrics import Metrics
from hybridrl.tracking.scores import Scored, validation_metrics, with_failures

_RESPONSES_AT_A_TIME = 4096
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]""", re.DOTALL)


class Evaluation:
    def __init__(self, config: EvaluationConfig) -> None:
        self.config = config

    def fit(self) -> None:
        say(*self.config.notices)
        if path := self.config.data.output_path:
            require_replaceable(
                Path(path).expanduser(), "data.output_path", "file of metrics", '\n  "val-aux/failed": '
            )
        metrics = dict(sorted(self.measure().items()))
        shown = {name: value for name, value in metrics.items() if value or not name.endswith("/failed")}
        shown = {n: v for n, v in shown.items() if not n.startswith("val-aux") or "/stderr@" in n or "/failed" in n}
        say(*(f"{name:<{max(map(len, shown))}}  {value:.6g}" for name, value in shown.items()))
        if path:
            try:
                (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
                write_text(file, json.dumps(metrics, indent=2) + "\n")
            except OSError as error:
                raise HybridRLError(f"data.output_path: cannot write {path} ({error.strerror}).") from None

    def measure(self) -> Metrics:
        most: dict[str, int] = defaultdict(int)  # The responses to a prompt of each source.
        truths = Truths("data.path")
        for row, texts in self._rows():  # A pass of its own, so that a faulty row costs no scoring.
            most[row.data_source] = max(most[row.data_source], len(texts))
            truths.note(row)
        with closing(start_manager(self.config.reward, set(most))) as manager:
            if self.config.data.require_ground_truth:
                truths.require(manager.sources_with_truth)
            results = list(self._score(manager))
        good, failed = ([each for each in results if math.isfinite(each.score) == ok] for ok in (True, False))
        for source in most.keys() - {response.source for response in good}:
            raise RewardError(f"No response of the data source {source!r} got a score. Check the reward.")
        scored: dict[str, list[Scored]] = defaultdict(list)
        for response in with_failures(good, failed):
            scored[response.source].append(response)
        metrics: Metrics = {"val-aux/failed": len(failed)}
        for source, responses in scored.items():
            by_prompt = defaultdict(list)
            for response in responses:
                by_prompt[response.prompt].append(response.score)
            metrics[f"test_score/{source}"] = float(np.mean([np.mean(scores) for scores in by_prompt.values()]))
            metrics |= validation_metrics(responses, most[source])
        return metrics

    def _score(self, manager: RewardManager) -> Iterator[Scored]:
        """A response that is null, or that could not be scored, has NaN."""
        responses = ((number, row, text) for number, (row, texts) in enumerate(self._rows()) for text in texts)
        while chunk := list(islice(responses, _RESPONSES_AT_A_TIME)):
            yield from (Scored(row.data_source, math.nan, {}, number) for number, row, text in chunk if text is None)
            if not (chunk := [response for response in chunk if response[2] is not None]):
                continue
            numbers, rows, texts = zip(*chunk, strict=True)
            scores, parts = as_rewards(manager(reward_batch(rows, [row.messages for row in rows], numbers, texts)))
            for number, row, score, part in zip(numbers, rows, scores, parts or [{}] * len(rows), strict=True):
                if not math.isfinite(score) and self.config.reward.on_failure == "raise":
                    raise RewardError(f"{row.origin} got no finite score. Set reward.on_failure=skip to continue.")
                yield Scored(row.data_source, float(score), part, number)

    @functools.cached_property
    def _columns(self) -> dict[str, dict[str, None]]:
        columns: dict[str, dict[str, None]] = defaultdict(dict)
        for origin, record, _ in self._records():
            columns[file_of(origin)] |= column_names(record)
        return columns

    def _records(self) -> Iterator[tuple[str, dict[str, Any], list[str | None]]]:
        data = self.config.data
        for origin, record in read_records(data.train_files, "data.path", "val", data.encoding):
            responses = _responses(record, origin, data.response_key)
            if data.reward_model_key != "reward_model":
                record["reward_model"] = record[_column(record, origin, data.reward_model_key, "data.reward_model_key")]
            # Responses left in a column such as `Output` would be taken for the ground truth.
            spent = set(map(fold, (data.response_key, data.image_key, "videos", "audios")))
            yield origin, {name: value for name, value in record.items() if fold(name) not in spent}, responses

    def _rows(self) -> Iterator[tuple[Row, list[str | None]]]:
        data = self.config.data
        for origin, record, responses in self._records():
            parse = functools.partial(parse_row, origin=origin, config=data, of_file=self._columns[file_of(origin)])
            try:
                row = parse(record)
            except DataError:
                if self.config.reward.reward_manager.name != "naive":
                    raise
                row = parse(record | {data.prompt_key: "-"})  # That manager reads no prompt.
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


def reward_batch(
    rows: Sequence[Any], prompts: list[Any], uids: Sequence[int], texts: Sequence[str | None]
) -> DataProto:
    """What a reward manager reads of responses to these rows or tasks."""
    columns = {name: [getattr(row, name) for row in rows] for name in ("data_source", "extra_info", "origin")}
    columns |= {"uid": list(map(str, uids)), "response_text": list(texts), "raw_prompt": prompts}
    return DataProto.from_dict(non_tensors=columns | {"reward_model": [{"ground_truth": r.ground_truth} for r in rows]})
