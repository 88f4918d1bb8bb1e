"""Data files as streams of numbered rows. A format is one function and one entry in `_READERS`."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hybridrl.data import quickstart
from hybridrl.data.errors import DataError, first_line, locate
from hybridrl.errors import did_you_mean
from hybridrl.registry import Registry

MAX_LINE_CHARACTERS = 256 * 2**20
BUILTIN_DATASETS: Registry[Callable[[], Iterable[dict]]] = Registry("built-in data set")
BUILTIN_DATASETS.register("quickstart/train", lambda: quickstart.rows("train"))
BUILTIN_DATASETS.register("quickstart/val", lambda: quickstart.rows("val"))

_BUILTIN = "builtin:"
Rows = Iterator[tuple[int, Any]]


def _read_parquet(path: Path, file: str) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:  # In small reads: a column of images can be larger than the memory.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            batches = parquet.iter_batches(batch_size=256)
            yield from enumerate((row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict")), 1)
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DataError(f"{file} cannot be read as parquet: {first_line(error)}") from error


def _read_json_lines(path: Path, file: str) -> Rows:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    # Text is decoded ahead of the line being read, so bad bytes are carried along until their own line comes up.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with path.open(encoding=encoding, errors=errors) as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(f"{locate(file, number)}: a line may hold {MAX_LINE_CHARACTERS:,} characters.")
                # Files joined with `cat` have byte-order marks in the middle, and DOS tools end one with Ctrl-Z.
                if line := line.strip().strip("\ufeff\x1a"):
                    yield number, _parse_line(line, locate(file, number))
        except UnicodeDecodeError as error:
            raise DataError(f"{file} starts as {encoding} but is not ({error.reason}). Save it as UTF-8.") from error


def _parse_line(line: str, origin: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError as error:
        raise DataError(f"{origin}: character {error.start + 1} is not UTF-8. Save the file as UTF-8.") from error
    except RecursionError as error:
        raise DataError(f"{origin}: the row is nested too deeply.") from error
    except ValueError as error:
        reason = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        if line.startswith("["):
            reason = "this is the start of a JSON array"
        elif not line.startswith("{"):
            reason = f"it starts with {line[:20]!r}"
        raise DataError(
            f"{origin}: not a JSON Lines row ({reason}). Each line must be one whole JSON object."
        ) from error


_READERS: dict[str, Callable[[Path, str], Rows]] = {
    ".parquet": _read_parquet,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
}


def _problem(file: str) -> str | None:
    if file.startswith(_BUILTIN):
        if file.removeprefix(_BUILTIN) in BUILTIN_DATASETS:
            return None
        choices = [_BUILTIN + name for name in BUILTIN_DATASETS.list_available()]
        return f"is not a built-in data set. Choices: {', '.join(choices) or 'none'}."
    path = Path(file).expanduser()
    if path.is_dir():
        return "is a folder. Name the files in it."
    if not path.exists():
        siblings = [sibling.name for sibling in path.parent.glob("*")]
        return f"does not exist (looked in {path.absolute().parent}).{did_you_mean(path.name, siblings)}"
    if path.suffix.lower() not in _READERS:
        return f"has an unknown format. The name must end in one of {', '.join(_READERS)}."
    return None


def check_files(files: Iterable[str], key: str) -> None:
    """Refuse files that are missing or of an unknown format, without reading them. `key` is the setting to blame."""
    for file in files:
        try:
            problem = _problem(file)
        except (OSError, RuntimeError) as error:  # RuntimeError is how `~nobody` fails.
            problem = f"cannot be opened: {first_line(error)}"
        if problem:
            raise DataError(f"{key}: {file} {problem}")


def read_rows(file: str) -> Rows:
    """The rows of a file that passed `check_files`, numbered from 1. In a text file the number is the line's."""
    if file.startswith(_BUILTIN):
        rows: Rows = enumerate(BUILTIN_DATASETS.get(file.removeprefix(_BUILTIN))(), 1)
    else:
        path = Path(file).expanduser()
        rows = _READERS[path.suffix.lower()](path, file)
    number = 0
    try:
        for number, row in rows:
            yield number, row
    except OSError as error:
        raise DataError(f"{file} cannot be read: {first_line(error)}") from error
    if not number:
        raise DataError(f"{file} has no rows.")


def read_records(files: Iterable[str], key: str, split: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """The one way to read users' data: each raw record of every kind of source, in order, with its origin.

    The origin names the file and the row, for `errors.column_error`. `key` is the setting that gave `files`. `split`,
    `train` or `val`, picks from a folder or a data set that has several. Values are as stored: nulls are kept, and
    every cell of a CSV file is text.
    """
    check_files(files := list(files), key)
    for file in files:
        for number, record in read_rows(file):
            if not isinstance(record, dict):
                problem = f"a row must be an object with named columns, got {reprlib.repr(record)}."
                raise DataError(f"{locate(file, number)}: {problem}")
            yield locate(file, number), record
