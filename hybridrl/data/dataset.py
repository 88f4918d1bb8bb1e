"""The prompts of a run, checked and tokenised once, at start-up."""

import heapq
import logging
import pickle
import random
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from hybridrl.data.encoding import encode_prompts, truncate
from hybridrl.data.errors import DataError, column_error, locate
from hybridrl.data.images import Album
from hybridrl.data.messages import Message
from hybridrl.data.processor import Processor
from hybridrl.data.readers import check_files, read_rows
from hybridrl.data.rows import Row, parse_row

if TYPE_CHECKING:
    from hybridrl.config.data import DataConfig

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME, _ROWS_WITH_IMAGES = 256, 16

_Numbered = tuple[int, tuple[str, Any]]  # A row's index, its origin and its raw columns.


@dataclass(frozen=True)
class Task:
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
    """Rows of one or more files. Every access gives a fresh `Task`, which its user may change."""

    def __init__(
        self,
        files: list[str],
        tokenizer: Any,
        config: "DataConfig",
        *,
        split: Literal["train", "val"],
        seed: int,
        plan: Callable[[Row], tuple[list[dict] | None, bool]] = lambda row: (row.tools, True),
        processor: Processor | None = None,
    ) -> None:
        """`plan` gives the tools that a row's prompt shows, and whether its source needs a reward function."""
        check_files(files, f"data.{split}_files")
        self.dropped = self.longest_prompt = 0
        self.sources: set[str] = set()
        self.scored_sources: set[str] = set()
        # Flat buffers: as Python objects, a million rows would take several times the memory.
        self._indices = array("q")
        self._tokens, self._token_ends = array("i"), array("q", [0])
        self._records, self._record_ends = bytearray(), array("q", [0])
        self._processor, self._album = processor, Album()

        def read() -> Iterator[_Numbered]:
            return enumerate((locate(f, n), raw) for f in files for n, raw in read_rows(f))

        if split == "train":
            rows = _select(read, config.train_max_samples, config.shuffle, seed if config.seed is None else config.seed)
        else:  # The same rows under every seed, so that runs can be compared.
            rows = _select(read, config.val_max_samples, config.shuffle, 0)
        pictured = False
        while chunk := list(islice(rows, _ROWS_WITH_IMAGES if processor else _ROWS_AT_A_TIME)):
            parsed = [parse_row(raw, origin, config, processor is not None) for _, (origin, raw) in chunk]
            pictured |= any(row.images for row in parsed)
            plans = list(map(plan, parsed))
            parsed = [replace(row, tools=tools) for row, (tools, _) in zip(parsed, plans, strict=True)]
            encoded = encode_prompts(parsed, tokenizer, config, processor)
            for (index, _), row, ids, (_, scored) in zip(chunk, parsed, encoded, plans, strict=True):
                self._add(index, row, ids, scored, config)
        if processor and not pictured:
            logger.warning("The model sees, but no row of data.%s_files has images in data.image_key's column.", split)
        if self.dropped and not len(self):
            raise DataError(
                f"All {self.dropped} prompts of data.{split}_files have more than {config.max_prompt_length} tokens, "
                "so 0 are left. Raise data.max_prompt_length."
            )

    def _add(self, index: int, row: Row, ids: list[int], scored: bool, config: "DataConfig") -> None:
        if len(ids) > config.max_prompt_length:
            if config.filter_overlong_prompts:
                self.dropped += 1
                return
            if config.truncation == "error":
                raise column_error(
                    row.origin,
                    config.prompt_key,
                    f"the prompt has {len(ids)} tokens, more than data.max_prompt_length={config.max_prompt_length}. "
                    "Raise that, or set data.filter_overlong_prompts=true, or data.truncation=left, right or middle.",
                )
            whole, ids = ids, truncate(ids, config.max_prompt_length, config.truncation)
            if self._processor and ids.count(self._processor.token_id) != whole.count(self._processor.token_id):
                raise column_error(
                    row.origin,
                    config.prompt_key,
                    f"the prompt has {len(whole)} tokens, and data.truncation={config.truncation} would cut an image. "
                    "Raise data.max_prompt_length, or set data.filter_overlong_prompts=true.",
                )
        self.longest_prompt = max(self.longest_prompt, len(ids))
        self.sources.add(row.data_source)
        if scored:
            self.scored_sources.add(row.data_source)
        self._indices.append(index)
        self._tokens.extend(ids)
        self._token_ends.append(len(self._tokens))
        # Only these bytes, made here from parsed values, are ever unpickled.
        fields = row.messages, row.data_source, row.ground_truth, row.extra_info, row.origin, row.columns, row.tools
        self._records += pickle.dumps((fields, [self._album.put(image, row.origin) for image in row.images]))
        self._record_ends.append(len(self._records))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        position = range(len(self))[position]
        ids = self._tokens[self._token_ends[position] : self._token_ends[position + 1]]
        record = self._records[self._record_ends[position] : self._record_ends[position + 1]]
        fields, shelves = pickle.loads(record)
        task = Task(self._indices[position], ids.tolist(), *fields)
        if self._processor is None:
            return task
        return replace(task, images=tuple(self._album.get(shelf, task.origin) for shelf in shelves))

    def __iter__(self) -> Iterator[Task]:
        return (self[position] for position in range(len(self)))


def _select(read: Callable[[], Iterator[_Numbered]], limit: int, shuffle: bool, seed: int) -> Iterator[_Numbered]:
    """At most `limit` rows, in file order, with none kept in memory: a random pick reads the files twice."""
    if limit <= 0:
        return read()
    if not shuffle:
        return islice(read(), limit)
    draw = random.Random(seed).random
    picked = set(heapq.nsmallest(limit, (index for index, _ in read()), key=lambda _: draw()))
    return islice((row for row in read() if row[0] in picked), len(picked))
