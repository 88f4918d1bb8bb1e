"""A private copy of the raw rows, on disk, from which any row can be read at any time."""

import bisect
import functools
import pickle
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridrl.data.errors import DataError, first_line, locate
from hybridrl.data.layout import VERL_TRUTH, column_names, fold
from hybridrl.data.readers import check_files, expand, is_batch, is_file, read_pieces
from hybridrl.data.readers.custom import read_custom
from hybridrl.data.readers.formats import ROWS_IN_A_BATCH, rows_of
from hybridrl.data.spool import Place, Spool

if TYPE_CHECKING:
    from hybridrl.config.sections.data import DataConfig

_ROWS_IN_A_BLOCK = 32  # Of Python objects, all of which are built to read one.
_BYTES_IN_A_BLOCK = 2**20

MadeRows = Mapping[tuple[str, str], Sequence[Any]]
"""The rows of sources that are not read, by their entry and split."""


class _Block(NamedTuple):
    file: str
    place: Place
    first: int | None  # The number of an Arrow batch's first row. Other blocks hold their rows' numbers.


class RowTable:
    """Rows are counted from 0 over all the files. Columnar ones are copied as they are, and never looked at."""

    def __init__(self, pieces: Iterable[tuple[str, int, Any]], labelled_by: Sequence[str], limit: int = -1) -> None:
        """Rows get the same entry in `labels` if they agree in the columns `labelled_by`. `limit` ends the reading."""
        self.labels = array("i")
        self.columns: dict[str, dict[str, None]] = defaultdict(dict)  # The `column_names` of each file.
        self._spool, self._codes = Spool(), dict[tuple, int]()
        self._blocks: list[_Block] = []
        self._starts = array("q")
        wanted = set(map(fold, labelled_by))
        self._labelling = functools.lru_cache(256)(lambda names: [name for name in names if fold(name) in wanted])
        for (file, columnar), group in groupby(pieces, lambda piece: (piece[0], is_batch(piece[2]))):
            size = 1 if columnar else _ROWS_IN_A_BLOCK
            while chunk := list(islice(group, min(size, limit - len(self)) if limit > 0 else size)):
                if columnar:
                    self._add_batch(*chunk[0])
                else:
                    self._add_rows(file, [piece[1:] for piece in chunk])
                if 0 < limit <= len(self):
                    return

    def _add(self, block: _Block, labels: Iterable[tuple]) -> None:
        self._blocks.append(block)
        self._starts.append(len(self))
        codes = self._codes
        self.labels.extend([codes.setdefault(label, len(codes)) for label in labels])

    def _add_rows(self, file: str, rows: list[tuple[int, Any]]) -> None:
        origin = locate(file, rows[0][0])
        try:
            data = pickle.dumps(rows)  # Only these bytes, made here from parsed values, are ever unpickled.
        except Exception as error:
            if len(rows) > 1:
                for row in rows:
                    self._add_rows(file, [row])
                return
            deep = isinstance(error, RecursionError)
            problem = "the row is nested too deeply." if deep else f"the row is not plain data: {first_line(error)}"
            raise DataError(f"{origin}: {problem}") from error
        for _, row in rows:
            self.columns[file] |= column_names(row)
        names = self._labelling
        labels = (
            tuple([(name, str(row[name])) for name in names(tuple(row))]) if isinstance(row, dict) else ()
            for _, row in rows
        )
        self._add(_Block(file, self._spool.put(data, origin), None), labels)

    def _add_batch(self, file: str, first: int, batch: Any) -> None:
        import pyarrow as pa

        step = max(1, min(ROWS_IN_A_BATCH, _BYTES_IN_A_BLOCK * len(batch) // max(1, batch.get_total_buffer_size())))
        names = self._labelling(tuple(batch.schema.names))
        self.columns[file] |= dict.fromkeys(batch.schema.names)
        own = [place for place, name in enumerate(batch.schema.names) if fold(name).startswith("reward_model")]
        for row in rows_of(batch.select(own), file, first) if own and VERL_TRUTH not in self.columns[file] else ():
            self.columns[file] |= column_names(row)
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        for start in range(0, len(batch), step):
            part, sink = batch.slice(start, step).replace_schema_metadata(), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, part.schema, options=options) as writer:
                writer.write_batch(part)
            place = self._spool.put(sink.getvalue().to_pybytes(), locate(file, first + start))
            try:
                columns = [zip(repeat(name), map(str, part.column(name).to_pylist())) for name in names]
            except (ValueError, KeyError) as error:
                rows_of(part, file, first + start)  # It names the row and the column.
                raise DataError(f"{file} cannot be read: {first_line(error)}") from error
            self._add(_Block(file, place, first + start), zip(*columns, strict=True) if names else [()] * len(part))

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self, indices: Iterable[int]) -> Iterator[tuple[str, Any]]:
        """The origin and the record of each. Neighbours are read together."""
        for at, group in groupby(indices, lambda index: bisect.bisect(self._starts, index) - 1):
            (file, place, first), offsets = self._blocks[at], [index - self._starts[at] for index in group]
            data = self._spool.get(*place)
            if first is None:
                rows = pickle.loads(data)
                yield from ((locate(file, rows[offset][0]), rows[offset][1]) for offset in offsets)
                continue
            import pyarrow as pa

            batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
            for _, pairs in groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]):
                run = [offset for _, offset in pairs]
                start = first + run[0]
                for number, row in enumerate(rows_of(batch.slice(run[0], len(run)), file, start), start):
                    yield locate(file, number), row


def load_table(
    files: list[str],
    key: str,
    split: str,
    config: "DataConfig",
    limit: int = -1,
    made: MadeRows | None = None,
    **offered: Any,
) -> RowTable:
    """`offered` is for a user's dataset class: the tokenizer and the processor."""
    made = made or {}

    def read(entry: str) -> Iterator[tuple[str, int, Any]]:
        if (entry, split) in made:
            return ((entry, number, row) for number, row in enumerate(made[entry, split], 1))
        return read_pieces(entry, split, config.encoding)

    if config.custom_cls.path:
        pieces = read_custom(files, config, split, **offered)
    else:
        check_files((entry for entry in files if (entry, split) not in made), key, split)
        pieces = (piece for entry in files for piece in read(entry))
    return RowTable(pieces, (config.reward_fn_key, config.agent_key), limit)


def checksum(files: list[str], split: str) -> int:
    """Of the bytes of those sources that are files."""
    total = 0
    for source in filter(is_file, (source for entry in filter(is_file, files) for source in expand(entry, split))):
        with Path(source).expanduser().open("rb") as file:
            while data := file.read(2**20):
                total = zlib.crc32(data, total)
    return total
