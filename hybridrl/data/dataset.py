"""The prompts of a run, checked and tokenised once: at start-up, or for a large set when they are first sampled."""

import heapq
import logging
import pickle
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hybridrl.config.sections.data import LAZY_ABOVE, CurationConfig, DataConfig
from hybridrl.data.curation.curator import Curator, Removal
from hybridrl.data.encoding import Ends, encode_prompts, truncate
from hybridrl.data.errors import DataError, column_error, file_of
from hybridrl.data.images import ImageStore
from hybridrl.data.messages import Message
from hybridrl.data.processor import Processor
from hybridrl.data.readers.table import MadeRows, RowTable, load_table
from hybridrl.data.rows import Row, Truths, parse_row
from hybridrl.data.spool import Spool

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 1024  # Of a lazy set, checked at start-up.
TOO_LONG, UNUSABLE = "too long", "unusable"

_ROWS_AT_A_TIME, _ROWS_WITH_IMAGES = 256, 16
_PENDING, _LEFT_OUT = 0, -1  # In the place of a prepared row's length in bytes.
_WARNINGS = 5


@dataclass(frozen=True)
class Task:
    """One prompt, checked and tokenised, with what its reward needs."""

    index: int
    """The row's number over all the files, from 0. Sampling and filtering do not change it."""
    prompt_ids: list[int]
    raw_prompt: list[Message] | str
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str
    """The file and the row, for error messages."""
    row: dict[str, Any]
    tools: list[dict] | None = None
    """The schemas that the prompt shows."""
    images: tuple[bytes, ...] | None = None
    """The files of the prompt's images, in its order. None if the model takes none."""


class PromptDataset:
    """Rows of one or more sources. Every access gives a fresh `Task`, which its user may change. Threads may share it.

    A `lazy` one also has positions for the rows that will turn out too long: `usable` tells them apart.
    """

    def __init__(
        self,
        files: list[str],
        tokenizer: Any,
        config: DataConfig,
        *,
        split: Literal["train", "val"],
        seed: int,
        plan: Callable[[Row], tuple[list[dict] | None, bool]] = lambda row: (row.tools, True),
        processor: Processor | None = None,
        key: str | None = None,
        lazy: bool | None = False,
        report: Callable[[Removal], None] = lambda removal: None,
        made: MadeRows | None = None,
    ) -> None:
        """`plan` gives the tools that a row's prompt shows, and whether its source needs a reward function.

        `key` is the setting that gave `files`. `lazy=None` goes by the number of rows. `report` hears of each row that
        is left out. With no tokenizer, none is too long.
        """
        key, training = key or f"data.{split}_files", split == "train"
        self.longest_prompt, self.usable_share, self.lazy = 0, 1.0, False
        self.removed: Counter[str] = Counter()
        self.sources: set[str] = set()
        self.scored_sources: set[str] = set()
        self.inferred: dict[str, set[str]] = {"prompts": set(), "answers": set()}  # Columns that no setting named.
        self.any_inferred = False
        self.truths = Truths(key)
        self._tokenizer, self._config, self._plan, self._processor = tokenizer, config, plan, processor
        self._report, self._lock, self.has_images = report, threading.Lock(), False
        self._spool, self._album = Spool(), ImageStore()
        self._source_of: dict[int, str] = {}  # By the table's labels.

        limit = config.train_max_samples if training else config.val_max_samples
        self._made = made
        self._table = self._load(files, key, split, -1 if config.shuffle else limit)
        self._labels = np.array(self._table.labels)
        # Validation has the same rows under every seed, so that runs can be compared.
        seed = (seed if config.seed is None else config.seed) if training else 0
        self._indices = _select(len(self._table), limit, config.shuffle, seed)
        self._curator = Curator(config.curation if training else CurationConfig(), self._remove)
        if self._curator.selects:
            kept = self._curator.select(self._indices.tolist(), self._parsed, self._validation_rows())
            self._indices = np.array(kept, dtype=np.int64)
        self._made = None
        self._places = np.zeros((len(self), 2), dtype=np.int64)
        self.lazy = len(self) > LAZY_ABOVE if lazy is None else lazy
        if self.lazy:
            self._survey()
        else:
            kept = self.usable(range(len(self)))
            self._indices, self._places, self._table = self._indices[kept], self._places[kept], RowTable((), ())
        if processor and not self.has_images:
            seen = f"a sample of {key}" if self.lazy else key
            logger.warning(
                "This is a vision-language model, but no row of %s has images in data.image_key's column.", seen
            )
        if self.lazy and len(self) and not self.usable_share:
            raise DataError(
                f"No row in a sample of {key} can be used: {self.losses}. Raise data.max_prompt_length, or set "
                "data.lazy=false to go through all the rows."
            )
        if self.dropped and not len(self):
            raise DataError(
                f"All {self.dropped} prompts of {key} have more than {config.max_prompt_length} tokens, "
                "so 0 are left. Raise data.max_prompt_length."
            )
        if self.removed and not len(self):
            raise DataError(f"No row of {key} is left: {self.losses}. See data.curation and data.skip_bad_rows.")

    @property
    def dropped(self) -> int:
        """The rows found too long so far."""
        return self.removed[TOO_LONG]

    @property
    def losses(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.removed.items())

    def _load(self, files: list[str], key: str, split: str, limit: int = -1) -> RowTable:
        offered = {"tokenizer": self._tokenizer, "processor": self._processor}
        return load_table(files, key, split, self._config, limit, self._made, **offered)

    def _remove(self, removal: Removal) -> None:
        self.removed[removal.reason] += 1
        self._report(removal)

    def _bad(self, origin: str, error: DataError) -> None:
        if not self._config.skip_bad_rows:
            late = " To leave such rows out, set data.skip_bad_rows=true." if self.lazy else ""
            raise DataError(f"{error}{late}") from error
        if self.removed[UNUSABLE] < _WARNINGS:
            logger.warning("Leaving out %s", error)
        self._remove(Removal(origin, UNUSABLE, str(error).removeprefix(origin).lstrip(",: ")))

    def _parsed(self, indices: list[int]) -> Iterator[tuple[int, Row]]:
        columns = self._table.columns
        for index, (origin, raw) in zip(indices, self._table.rows(indices), strict=True):
            try:
                row = parse_row(raw, origin, self._config, self._processor is not None, columns[file_of(origin)])
            except DataError as error:
                self._bad(origin, error)
            else:
                self.any_inferred |= row.inferred
                yield index, row

    def _validation_rows(self) -> Iterator[Row]:
        """All of them, whichever a run picks. Only their prompts matter."""
        config = replace(self._config, answer_key=None, reward_fn_key=DataConfig.reward_fn_key, infer_columns=True)
        for name, files in config.validation.items():
            table = self._load(files, f"data.val_sets.{name}" if name else "data.val_files", "val")
            for origin, raw in table.rows(range(len(table))):
                try:
                    yield parse_row(raw, origin, config, self._processor is not None, table.columns[file_of(origin)])
                except DataError as error:
                    if not config.skip_bad_rows:
                        raise
                    logger.warning("No overlap is looked for with %s", error)

    def _survey(self) -> None:
        """Meet every data source and agent before the run starts, and learn how many rows to expect."""
        labels = self._labels[self._indices]
        for label, first in zip(*np.unique(labels, return_index=True), strict=True):
            self.usable([first])
            for position in () if label in self._source_of else map(int, np.flatnonzero(labels == label)):
                if self.usable([position]) or label in self._source_of:
                    break
        self.usable_share = len(self.sample()) / max(1, min(len(self), SAMPLE_ROWS))
        self.longest_prompt = self._config.max_prompt_length

    def sample(self) -> list[int]:
        """The usable ones of some positions that are spread over the whole set."""
        count = min(len(self), SAMPLE_ROWS)
        return self.usable([number * (len(self) - 1) // max(1, count - 1) for number in range(count)])

    def usable(self, positions: Iterable[int]) -> list[int]:
        """Those of `positions` that hold a prompt."""
        asked = np.fromiter(positions, dtype=np.int64)
        size = _ROWS_WITH_IMAGES if self._processor else _ROWS_AT_A_TIME
        with self._lock:
            pending = np.unique(asked[self._places[asked, 1] == _PENDING])
            for start in range(0, len(pending), size):
                self._prepare(pending[start : start + size])
            return asked[self._places[asked, 1] > 0].tolist()

    def _prepare(self, positions: np.ndarray) -> None:
        rows, scored = {}, {}
        for index, row in self._parsed(self._indices[positions].tolist()):
            row = self._curator.edit(index, row)
            try:
                tools, scored[index] = self._plan(row)
            except DataError as error:
                self._bad(row.origin, error)
            else:
                rows[index] = replace(row, tools=tools)
        places = {}
        for index, whole in self._encoded(rows).items():
            row = rows[index]
            ids = self._fitted(row, whole)
            self._source_of[self._labels[index]] = row.data_source
            if ids is not None or self.lazy:  # There, the next row of this source may well fit.
                self.sources.add(row.data_source)
                self.scored_sources.update([row.data_source] * scored[index])
            if ids is not None:
                places[index] = self._store(row, ids)
                if scored[index]:
                    self.truths.note(row)
        self._places[positions] = [places.get(index, (0, _LEFT_OUT)) for index in self._indices[positions].tolist()]

    def _encoded(self, rows: dict[int, Row]) -> dict[int, list[int]]:
        if self._tokenizer is None:
            return {index: [] for index in rows}
        try:
            encoded = encode_prompts(list(rows.values()), self._tokenizer, self._config, self._processor)
        except DataError as error:
            if len(rows) > 1:
                return {index: ids for index, row in rows.items() for ids in self._encoded({index: row}).values()}
            self._bad(next(iter(rows.values())).origin, error)
            return {}
        return dict(zip(rows, encoded, strict=True))

    def _fitted(self, row: Row, ids: list[int]) -> list[int] | None:
        config = self._config
        if len(ids) <= config.max_prompt_length:
            return ids
        count = f"over {len(ids)}" if isinstance(ids, Ends) else len(ids)
        if config.filter_overlong_prompts:
            self._remove(Removal(row.origin, TOO_LONG, f"{count} tokens"))
            return None
        if config.truncation == "error":
            raise column_error(
                row.origin,
                row.prompt_column,
                f"the prompt has {count} tokens, more than data.max_prompt_length={config.max_prompt_length}. "
                "Raise that, or set data.filter_overlong_prompts=true, or data.truncation=left, right or middle.",
            )
        cut = truncate(ids, config.max_prompt_length, config.truncation)
        if self._processor and cut.count(self._processor.token_id) != ids.count(self._processor.token_id):
            raise column_error(
                row.origin,
                row.prompt_column,
                f"the prompt has {count} tokens, and data.truncation={config.truncation} would cut an image. "
                "Raise data.max_prompt_length, or set data.filter_overlong_prompts=true.",
            )
        return cut

    def _store(self, row: Row, ids: list[int]) -> tuple[int, int]:
        self.longest_prompt, self.has_images = max(self.longest_prompt, len(ids)), self.has_images or bool(row.images)
        self.inferred["prompts"] |= {row.prompt_column} - {self._config.prompt_key}
        self.inferred["answers"] |= {row.answer_column or ""} - {self._config.answer_key, ""}
        # Only these bytes, made here from parsed values, are ever unpickled.
        fields = row.messages, row.data_source, row.ground_truth, row.extra_info, row.origin, row.columns, row.tools
        shelves = [self._album.put(image, row.origin) for image in row.images]
        return self._spool.put(pickle.dumps((ids, fields, shelves)), row.origin)

    def positions_by_source(self) -> dict[str, np.ndarray]:
        labels = self._labels[self._indices]
        codes = {name: [code for code, its in self._source_of.items() if its == name] for name in sorted(self.sources)}
        return {name: np.flatnonzero(np.isin(labels, own)) for name, own in codes.items()}

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        position = range(len(self))[position]
        if self.lazy and not self.usable([position]):
            raise DataError(f"{next(self._table.rows([int(self._indices[position])]))[0]} was left out of the data.")
        ids, fields, shelves = pickle.loads(self._spool.get(*self._places[position].tolist()))
        task = Task(int(self._indices[position]), ids, *fields)
        if self._processor is None:
            return task
        return replace(task, images=tuple(self._album.get(shelf, task.origin) for shelf in shelves))

    def __iter__(self) -> Iterator[Task]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from map(self.__getitem__, self.usable(range(len(self))[start : start + _ROWS_AT_A_TIME]))


def _select(size: int, limit: int, shuffle: bool, seed: int) -> np.ndarray:
    """The indices of at most `limit` rows, in file order."""
    if not 0 < limit < size:
        return np.arange(size)
    draw = random.Random(seed).random
    return np.sort(heapq.nsmallest(limit, range(size), key=lambda _: draw())) if shuffle else np.arange(limit)
