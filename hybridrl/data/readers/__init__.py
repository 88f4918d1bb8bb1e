"""From an entry of `data.train_files` to its rows, whatever kind of source it names."""

import glob
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hybridrl.config.sections.data import LOOP_SOURCE
from hybridrl.data import quickstart
from hybridrl.data.errors import DataError, first_line, locate
from hybridrl.data.readers.formats import READERS, Pieces, format_of, read_file, rows_of
from hybridrl.data.readers.services import HUB, SPLITS, SQL, read_hub, read_sql
from hybridrl.errors import did_you_mean
from hybridrl.runtime import redaction
from hybridrl.runtime.registry import Registry

BUILTIN_DATASETS: Registry[Callable[[], Iterable[dict]]] = Registry("built-in data set")
BUILTIN_DATASETS.register("quickstart/train", lambda: quickstart.rows("train"))
BUILTIN_DATASETS.register("quickstart/val", lambda: quickstart.rows("val"))

_BUILTIN = "builtin:"
_SQLITE = (".db", ".sqlite", ".sqlite3")
_BOOKKEEPING = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_OTHER_DATA = re.compile(
    r"\.(xls[xmb]?|ods|numbers|zstd?|lz4|br|zip|7z|rar|tar|tgz|gz|bz2|xz|pkl|pickle|feather|pq|orc|avro|h5|hdf5|db|sqlite3?)$",
    re.IGNORECASE,
)

Rows = Iterator[tuple[int, Any]]


def is_file(source: str) -> bool:
    return not source.startswith((_BUILTIN, LOOP_SOURCE, "sql:", "hf:"))


def is_batch(piece: Any) -> bool:
    return type(piece).__name__ == "RecordBatch"


def expand(entry: str, split: str | None = None) -> list[str]:
    """The files of a folder or a pattern, or else the one source. Raises ValueError with what is wrong."""
    if entry.startswith(_BUILTIN) and entry.removeprefix(_BUILTIN) not in BUILTIN_DATASETS:
        choices = [_BUILTIN + name for name in BUILTIN_DATASETS.list_available()]
        raise ValueError(f"is not a built-in data set. Choices: {', '.join(choices) or 'none'}.")
    if entry.startswith(LOOP_SOURCE):
        raise ValueError("names an agent loop's own tasks, which only an RL run can read.")
    if entry.startswith("sql:") and not SQL.fullmatch(entry):
        raise ValueError("must have the form sql:TABLE@URL.")
    if entry.startswith("hf:") and not HUB.fullmatch(entry):
        raise ValueError("must have the form hf:OWNER/NAME:SUBSET@SPLIT, where the last two parts are optional.")
    if not is_file(entry):
        return [entry]
    if "://" in entry:
        raise ValueError("is a URL. Write a table as sql:TABLE@URL and a data set as hf:OWNER/NAME; download a file.")
    path = Path(entry).expanduser()
    if path.is_dir():
        return _in_folder(path, split)
    if path.exists():
        if path.suffix.lower() in _SQLITE:
            return [f"sql:sqlite:///{path}"]
        if not format_of(path):
            raise ValueError(f"has an unknown format. The name must end in one of {', '.join([*READERS, *_SQLITE])}.")
        return [entry]
    if re.search(r"[*?[]", entry):
        matches = sorted(glob.glob(str(path), recursive=True))
        kept = set(_with_rows(map(Path, matches)))
        if files := [file for file in matches if Path(file) in kept]:
            _refuse_unreadable(map(Path, matches), "matches")
            return files
        raise ValueError(f"matches no file that ends in one of {', '.join(READERS)}.")
    hint = did_you_mean(path.name, [sibling.name for sibling in path.parent.glob("*")])
    if not hint and not path.suffix and re.fullmatch(r"\w[\w.-]*/[\w.-]+", entry):
        hint = f" For a data set on the Hugging Face hub, write hf:{entry}."
    raise ValueError(f"does not exist (looked in {path.absolute().parent}).{hint}")


def _holds_rows(path: Path) -> bool:
    # `datasets` leaves the results of its `map` calls beside a saved data set.
    cached = path.name.startswith("cache-") and path.suffix == ".arrow"
    return bool(format_of(path)) and path.name not in _BOOKKEEPING and not cached and path.is_file()


def _with_rows(paths: Iterable[Path]) -> list[Path]:
    files = list(filter(_holds_rows, paths))
    shards = {
        folder: _saved_shards(folder) for folder in dict.fromkeys(f.parent for f in files if f.suffix == ".arrow")
    }
    return [f for f in files if f.suffix != ".arrow" or (names := shards[f.parent]) is None or f.name in names]


def _saved_shards(folder: Path) -> set[str] | None:
    """Those that count in a folder of `save_to_disk`, which leaves the shards and splits of what it saves over."""
    files = _listed(folder / "state.json", "_data_files")
    splits = _listed(folder.absolute().parent / "dataset_dict.json", "splits")
    if files is None:
        return None
    names = [str(file.get("filename")) for file in files if isinstance(file, dict)]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ValueError(f"lacks {folder / missing[0]}, which its state.json lists.")
    return set() if splits and folder.name not in splits else set(names)


def _listed(file: Path, key: str) -> list[Any] | None:
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"has a damaged {file}.") from None
    return content[key] if isinstance(content, dict) and isinstance(content.get(key), list) else None


def _refuse_unreadable(paths: Iterable[Path], verb: str) -> None:
    for path in paths:
        if not format_of(path) and _OTHER_DATA.search(path.name) and path.is_file():
            raise ValueError(
                f"{verb} {path.name}, whose format cannot be read. Convert it to one of {', '.join(READERS)}; or to "
                "leave it out, name the other files or a pattern."
            )


def _in_folder(folder: Path, split: str | None) -> list[str]:
    """A folder that holds several splits gives one, so that nobody trains on the test set by naming its folder."""
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*"))]
    inside = [path for path in inside if not any(part.startswith((".", "_")) for part in path.parts)]
    _refuse_unreadable((folder / path for path in inside), "holds")
    if not (files := [path.relative_to(folder) for path in _with_rows(folder / path for path in inside)]):
        raise ValueError(f"is a folder with no file that ends in one of {', '.join(READERS)}.")
    words = {path: re.findall("[a-z]+", str(path).lower()) for path in files}
    splits = {name: [path for path in files if name in words[path]] for names in SPLITS.values() for name in names}
    if len(present := [name for name, paths in splits.items() if paths]) > 1:
        chosen = next((splits[name] for name in SPLITS.get(split or "", ()) if splits[name]), [])
        if not chosen or any(sum(name in words[path] for name in present) > 1 for path in chosen):
            raise ValueError(f"holds the splits {', '.join(present)}. Name the files of one, or a pattern.")
        files = chosen
    elif split in SPLITS and present and present[0] not in SPLITS[split] and len(splits[present[0]]) < len(files):
        raise ValueError(f"holds {splits[present[0]][0]} among other files. Name the files to read, or a pattern.")
    seen: dict[str, Path] = {}
    for path in files:
        if (twin := seen.setdefault(str(path).lower().rpartition(str(format_of(path)))[0], path)) != path:
            raise ValueError(f"holds both {twin} and {path}. Name one of them, or a pattern.")
    return [str(folder / path) for path in files]


def check_files(files: Iterable[str], key: str, split: str | None = None) -> None:
    """Refuse files that are missing or of an unknown format, without reading them. `key` is the setting to blame."""
    for entry in files:
        try:
            expand(entry, split)
        except (OSError, RuntimeError) as error:  # RuntimeError is how `~nobody` fails.
            raise DataError(f"{key}: {entry} cannot be opened: {first_line(error)}") from None
        except ValueError as error:
            raise DataError(f"{key}: {redaction.hide(entry)} {error}") from None


def read_pieces(entry: str, split: str | None = None, encoding: str | None = None) -> Iterator[tuple[str, int, Any]]:
    """For an entry that passed `check_files`: each row or Arrow batch, after the name of its file and its number."""
    empty = True
    for source in expand(entry, split):
        if source.startswith(_BUILTIN):
            pieces: Pieces = enumerate(BUILTIN_DATASETS.get(source.removeprefix(_BUILTIN))(), 1)
        elif source.startswith("sql:"):
            pieces, source = read_sql(source), redaction.hide(source)
        else:
            pieces = read_file(source, encoding) if is_file(source) else read_hub(source, split)
        for number, piece in pieces:
            empty = False
            yield source, number, piece
    if empty:
        raise DataError(f"{redaction.hide(entry)} has no rows.")


def _rows(entry: str, split: str | None, encoding: str | None = None) -> Iterator[tuple[str, int, Any]]:
    for file, first, piece in read_pieces(entry, split, encoding):
        for number, row in enumerate(rows_of(piece, file, first) if is_batch(piece) else [piece], first):
            yield file, number, row


def read_rows(file: str) -> Rows:
    """The rows of a file that passed `check_files`, numbered from 1. In JSON Lines and CSV the number is the line's."""
    return ((number, row) for _, number, row in _rows(file, None))


def check_record(record: Any, origin: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise DataError(f"{origin}: a row must be an object with named columns, got {reprlib.repr(record)}.")
    return record


def read_records(
    files: Iterable[str], key: str, split: str | None = None, encoding: str | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The one way to read users' data: each raw record of every kind of source, in order, with its origin.

    The origin names the file and the row, for `errors.column_error`. `key` is the setting that gave `files`. `split`,
    `train` or `val`, picks from a folder or a data set that has several. `encoding` is `data.encoding`. Values are
    as stored: null columns are kept, and every cell of a CSV file is text.
    """
    check_files(files := list(files), key, split)
    for entry in files:
        for file, number, record in _rows(entry, split, encoding):
            yield (origin := locate(file, number)), check_record(record, origin)
