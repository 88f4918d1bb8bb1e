"""What these scripts share: finding the raw files, and writing rows in the layout of docs/data.md."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hybridrl.data.errors import DataError, column_error, first_line
from hybridrl.data.parquet_writer import write_parquet
from hybridrl.data.readers import read_records
from hybridrl.errors import HybridRLError


class Raw:
    """A row of the raw data. Its columns are found in any letter case."""

    def __init__(self, origin: str, record: dict[str, Any]) -> None:
        self.origin, self._columns = origin, {str(name).lower(): value for name, value in record.items()}

    def get(self, name: str) -> Any:
        return self._columns.get(name)

    def text(self, name: str) -> str:
        if not isinstance(value := self.get(name), str | int | float):
            raise self.error(name, "expected text.")
        return str(value)

    def error(self, name: str, problem: str) -> DataError:
        return column_error(self.origin, name, problem)


@dataclass
class Problem:
    source: str
    prompt: str
    ground_truth: Any
    extra_info: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass
class Conversion:
    name: str
    repository: str
    folder: str
    """Where the repository keeps its parquet files."""
    ability: str
    convert: Callable[[Raw], Problem | None]
    """None leaves out a row that has nothing to score a response by."""
    splits: dict[str, tuple[str, ...]] = field(default_factory=lambda: {"train": ("train",), "test": ("test",)})
    """For each file to write, the names that its raw files may have."""

    def main(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "--local_dataset_path", type=Path, help=f"a folder with the raw files (default: {self.repository})"
        )
        parser.add_argument(
            "--local_save_dir", "--local_dir", type=Path, default=Path("data", self.name), help="default: %(default)s"
        )
        args = parser.parse_args()
        try:
            raw = args.local_dataset_path.expanduser() if args.local_dataset_path else self._download()
            self._write(raw, args.local_save_dir.expanduser())
        except (HybridRLError, OSError) as error:
            sys.exit(f"error: {error}")

    def _download(self) -> Path:
        from huggingface_hub import snapshot_download

        try:
            pattern = str(Path(self.folder, "*.parquet"))
            return Path(snapshot_download(self.repository, repo_type="dataset", allow_patterns=pattern))
        except Exception as error:  # The hub client and its HTTP library share no base class.
            problem = f"Cannot download {self.repository}: {first_line(error)}"
            raise DataError(f"{problem} Try --local_dataset_path.") from error

    def _find(self, raw: Path, names: tuple[str, ...]) -> list[Path]:
        """`train.jsonl`, `train.parquet`, or shards as the hub names them; or the one file, if one is all it takes."""
        if raw.is_file() and len(self.splits) == 1:
            return [raw]
        for place in (raw, raw / self.folder):
            for pattern in (name + ending for name in names for ending in (".jsonl", ".parquet", "-*.parquet")):
                if files := sorted(place.glob(pattern)):
                    return files
        raise DataError(f"Found no {names[0]}.jsonl or {names[0]}.parquet in {raw}.")

    def _write(self, raw: Path, target: Path) -> None:
        inputs = {split: self._find(raw, names) for split, names in self.splits.items()}
        outputs = {split: target / f"{split}.parquet" for split in inputs}
        if {file.resolve() for files in inputs.values() for file in files} & set(map(Path.resolve, outputs.values())):
            raise DataError("The output would overwrite the raw files. Choose another --local_save_dir.")
        target.mkdir(parents=True, exist_ok=True)
        drafts, reports = {split: target / f".{split}.partial" for split in inputs}, []
        try:  # A faulty row in any split leaves every earlier file as it was.
            for split, files in inputs.items():
                left_out: set[str] = set()
                if not (count := write_parquet(partial(self._rows, split, files, left_out), drafts[split])):
                    raise DataError(f"No row of {files[0]} has anything to score a response by.")
                more = f", and left out {len(left_out)} with nothing to score by" if left_out else ""
                reports.append(f"Wrote {count} rows to {outputs[split]}{more}")
            for split, draft in drafts.items():
                draft.replace(outputs[split])
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
        print(*reports, sep="\n")

    def _rows(self, split: str, files: list[Path], left_out: set[str]) -> Iterator[dict[str, Any]]:
        for index, (origin, record) in enumerate(read_records(list(map(str, files)), "--local_dataset_path")):
            if (problem := self.convert(Raw(origin, record))) is None:
                left_out.add(origin)
                continue
            yield {
                "data_source": problem.source,
                "prompt": [{"role": "user", "content": problem.prompt}],
                **problem.columns,
                "ability": self.ability,
                "reward_model": {"style": "rule", "ground_truth": problem.ground_truth},
                "extra_info": {"split": split, "index": index, **problem.extra_info},
            }
