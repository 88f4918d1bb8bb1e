"""Objects in memory as files, which workers read and a resumed run compares. A file is named by its content."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import transformers

from hybridrl.errors import ConfigError


def dataset_files(given: Any, key: str, folder: Path) -> Any:
    """The value for `key`."""
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    if isinstance(given, Mapping) or not hasattr(given, "__len__"):
        raise ConfigError(
            f"{key} takes paths, a Dataset, a DataFrame or a list of rows, not a {type(given).__name__}. Pick one "
            "split of a DatasetDict, and make a list of a stream."
        )
    if not len(given):
        raise ConfigError(f"The dataset for {key} has no rows.")
    if isinstance(given, list | tuple) and all(isinstance(each, str | os.PathLike) for each in given):
        return list(map(os.fspath, given))
    try:
        if hasattr(given, "iloc"):
            return [_kept(folder, "rows", ".parquet", lambda file: given.to_parquet(file, index=False))]
        # A transform is applied only to rows that are read.
        if hasattr(given, "to_parquet") and given.format["type"] != "custom":
            return [_kept(folder, "rows", ".parquet", given.to_parquet)]
    except pa.ArrowException as error:
        raise ConfigError(f"The dataset for {key} is no table: {error}. Give a list of its rows.") from None
    return [_kept(folder, "rows", ".jsonl", lambda file: _write_rows(given, key, file))]


def _write_rows(rows: Any, key: str, file: Path) -> None:
    with file.open("w", encoding="utf-8") as lines:
        for number in range(len(rows)):
            try:
                lines.write(json.dumps(dict(rows[number]), default=lambda array: array.tolist()) + "\n")
            except (TypeError, ValueError, AttributeError) as error:
                raise ConfigError(
                    f"Row {number + 1} of the dataset for {key} is no dictionary of plain values ({error}). Give "
                    "images as paths, or in a datasets.Dataset."
                ) from None


def model_paths(model: Any, tokenizer: Any, folder: Path) -> dict[str, str]:
    """The values for `path` and `tokenizer_path`, as far as they are given."""
    if not (isinstance(tokenizer, str | os.PathLike | None) or hasattr(tokenizer, "save_pretrained")):
        raise ConfigError(f"tokenizer takes a name, a folder or a tokenizer, not a {type(tokenizer).__name__}.")
    if isinstance(model, transformers.PreTrainedModel) and not hasattr(model, "peft_config"):
        reader = model.name_or_path if tokenizer is None else tokenizer
        if isinstance(reader, str | os.PathLike):
            if not reader:
                raise ConfigError("The model was not loaded by name, so its tokenizer is not known. Give `tokenizer`.")
            reader = transformers.AutoProcessor.from_pretrained(reader)
        return {"path": _kept(folder, "model", "", lambda to: (model.save_pretrained(to), reader.save_pretrained(to)))}
    if not isinstance(model, str | os.PathLike | None):
        raise ConfigError(
            f"model takes a name, a folder or a transformers model without adapters, not a {type(model).__name__}. "
            "For LoRA, set actor_rollout_ref.model.lora_rank."
        )
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer = _kept(folder, "tokenizer", "", tokenizer.save_pretrained)
    return {key: os.fspath(path) for key, path in {"path": model, "tokenizer_path": tokenizer}.items() if path}


def _kept(folder: Path, stem: str, suffix: str, write: Callable[[Path], Any]) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write(made := Path(scratch, stem))
        digest = hashlib.sha256()
        for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        if not (target := folder / f"{stem}-{digest.hexdigest()[:12]}{suffix}").exists():
            made.rename(target)
    return str(target)
