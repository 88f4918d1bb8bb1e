"""Reading config files."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hybridrl.config.fields import MAX_DEPTH, flatten, nest
from hybridrl.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
_UNREADABLE = (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError)


def read_resolved(file: Path, kind: type = dict) -> Any:
    """With the values that its `${...}` refer to."""
    try:
        return OmegaConf.to_container(OmegaConf.create(read_yaml(file, kind)), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{file}: {str(error).splitlines()[0]}") from None


def read_yaml(file: Path, kind: type = dict) -> Any:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than the {MAX_FILE_BYTES} bytes that a config may have.")
        with file.open("rb") as stream:  # As bytes, YAML finds the encoding itself.
            tree = OmegaConf.to_container(OmegaConf.load(stream))
    except _UNREADABLE as error:
        raise _unreadable(file, error) from None
    if not isinstance(tree, kind):
        raise ConfigError(f"{file} must hold {'sections of keys' if kind is dict else 'a list'}.")
    return tree


def read_config(file: Path, bases: Mapping[str, dict[str, Any]], engine: str | None) -> dict[Any, Any]:
    """With what its `defaults` list names: files near it, or `bases`, which stand in for verl's own files."""
    if "defaults" not in (tree := read_yaml(file)):
        return tree
    store = ConfigStore.instance()
    for name in ("dp", "megatron"):
        store.store(name, {"model_engine": "megatron"} if name == "megatron" else {}, "model_engine", "_global_")
    for name, settings in bases.items():
        store.store(name, {"defaults": [{"model_engine": "dp"}, "_self_"], **nest(settings)})
    try:
        with warnings.catch_warnings(), initialize_config_dir(str(file.parent.absolute()), version_base=None):
            warnings.simplefilter("ignore")  # Its `hydra.searchpath` may name verl's folder, which need not exist.
            try:
                composed: Any = OmegaConf.to_container(compose(file.name, [f"model_engine={engine}"] if engine else []))
            except ConfigCompositionException:  # Then `model_engine` chooses no file, and is just a key.
                composed = OmegaConf.to_container(compose(file.name))
    except (HydraException, ValueError, *_UNREADABLE) as error:
        raise _unreadable(file, str(error).split("\n\n")[0]) from None
    return composed


def spellings(file: Path, depth: int = 0) -> dict[str, list[Any]]:
    """For each dotted key, its values as text: in a file that `read_config` has read, and then in those it includes."""
    tree = yaml.load(file.read_bytes(), yaml.BaseLoader) or {}  # This loader makes nothing but text.
    found: dict[str, list[Any]] = {}
    for name, text in flatten(tree):
        found.setdefault(name.replace("<<.", ""), []).append(text)
    for entry in tree.get("defaults") or () if depth < MAX_DEPTH else ():
        for group, choice in entry.items() if isinstance(entry, dict) else [("", entry)]:
            folder, _, package = group.removeprefix("override ").removeprefix("optional ").partition("@")
            if (included := file.parent / folder / f"{str(choice).removesuffix('.yaml')}.yaml").is_file():
                for name, texts in spellings(included, depth + 1).items():
                    for placed in {name, f"{package or folder.replace('/', '.')}.{name}"}:
                        found.setdefault(placed, []).extend(texts)
    return found


def as_spelled(value: Any, texts: list[Any]) -> Any:
    """Of `texts`, the first that YAML reads as `value`, if that is a number, a switch or a list with some."""
    for text in texts:
        if isinstance(value, list) and isinstance(text, list) and len(value) == len(text):
            return [as_spelled(item, [spelled]) or item for item, spelled in zip(value, text, strict=True)]
        if isinstance(value, int | float) and isinstance(text, str):
            with contextlib.suppress(*_UNREADABLE):
                if text == str(value) or OmegaConf.to_container(OmegaConf.create(f"[{text}]")) == [value]:
                    return text
    return None


def _unreadable(file: Path, error: object) -> ConfigError:
    return ConfigError(f"Cannot read the config {file}: {' '.join(str(error).split())}")
