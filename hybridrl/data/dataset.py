"""The prompts of a run, checked and tokenised once, at start-up."""

import heapq
import pickle
import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from hybridrl.data.encoding import encode_prompts, truncate
from hybridrl.data.errors import DataError, column_error, locate
from hybridrl.data.messages import Message
from hybridrl.data.readers import check_files, read_rows
from hybridrl.data.rows import Row, parse_row

if TYPE_CHECKING:
    from hybridrl.config.data import DataConfig

_ROWS_AT_A_TIME = 256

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

        rows: Iterator[_Numbered] = enumerate((locate(f, n), raw) for f in files for n, raw in read_rows(f))
        if split == "train":
            rows = _select(rows, config.train_max_samples, config.shuffle, seed if config.seed is None else config.seed)
        else:  # The same rows under every seed, so that runs can be compared.
            rows = _select(rows, config.val_max_samples, config.shuffle, 0)
        while chunk := list(islice(rows, _ROWS_AT_A_TIME)):
            parsed = [parse_row(raw, origin, config) for _, (origin, raw) in chunk]
            plans = list(map(plan, parsed))
            parsed = [replace(row, tools=tools) for row, (tools, _) in zip(parsed, plans, strict=True)]
            encoded = encode_prompts(parsed, tokenizer, config)
            for (index, _), row, ids, (_, scored) in zip(chunk, parsed, encoded, plans, strict=True):
                self._add(index, row, ids, scored, config)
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
            ids = truncate(ids, config.max_prompt_length, config.truncation)
        self.longest_prompt = max(self.longest_prompt, len(ids))
        self.sources.add(row.data_source)
        if scored:
            self.scored_sources.add(row.data_source)
        self._indices.append(index)
        self._tokens.extend(ids)
        self._token_ends.append(len(self._tokens))
        # Only these bytes, made here from parsed values, are ever unpickled.
        self._records += pickle.dumps(
            (row.messages, row.data_source, row.ground_truth, row.extra_info, row.origin, row.columns, row.tools)
        )
        self._record_ends.append(len(self._records))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        position = range(len(self))[position]
        ids = self._tokens[self._token_ends[position] : self._token_ends[position + 1]]
        record = self._records[self._record_ends[position] : self._record_ends[position + 1]]
        return Task(self._indices[position], ids.tolist(), *pickle.loads(record))

    def __iter__(self) -> Iterator[Task]:
        return (self[position] for position in range(len(self)))


def _select(rows: Iterable[_Numbered], limit: int, shuffle: bool, seed: int) -> Iterator[_Numbered]:
    """At most `limit` rows, in file order, with no more than that in memory."""
    if limit <= 0:
        return iter(rows)
    if not shuffle:
        return islice(rows, limit)
    draw = random.Random(seed).random
    return iter(sorted(heapq.nsmallest(limit, rows, key=lambda _: draw()), key=lambda row: row[0]))
