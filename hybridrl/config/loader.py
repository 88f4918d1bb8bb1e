"""From a command line to a checked config."""

import importlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, overload

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hybridrl import redaction
from hybridrl.algorithms import ALGORITHM_TYPES
from hybridrl.config.fields import build, flatten, keys_of, nest, values_of
from hybridrl.config.schema import Config
from hybridrl.config.verl_keys import translate
from hybridrl.errors import ConfigError, did_you_mean

C = TypeVar("C", bound=Config)
Setting = tuple[str, Any]
MAX_FILE_BYTES = 1 << 20
_SMALL = "quick_start."


class _Number(NamedTuple):
    """With its spelling, which counts for a key that takes text: there 20260101_12 and 0.5_2 are no numbers."""

    value: float
    text: str


@overload
def load_config(overrides: Sequence[str] = (), *, files: Sequence[str | Path] = ()) -> Config: ...


@overload
def load_config(overrides: Sequence[str] = (), *, files: Sequence[str | Path] = (), schema: type[C]) -> C: ...


def load_config(overrides: Sequence[str] = (), *, files: Sequence[str | Path] = (), schema: Any = Config) -> Any:
    """Compose, translate and check a config, with no model, data or cluster.

    Later layers win: the schema's defaults, the quick-start preset, `algorithm.algorithm_type`'s preset, `files`, a
    file named by `--config-path` and `--config-name`, and the overrides, which have Hydra's syntax. A file's
    `quick_start` section holds keys that apply only while `data.train_files` is not set.
    """
    import_external_modules()
    notices: list[str] = []
    named_files, settings = _parse(schema, overrides)
    from_files = [setting for file in (*files, *named_files) for setting in _read(Path(file))]
    from_command = _layer(schema, settings, notices)
    general = _layer(schema, [setting for setting in from_files if not setting[0].startswith(_SMALL)], notices)
    small = [(name.removeprefix(_SMALL), value) for name, value in from_files if name.startswith(_SMALL)]
    layers, chosen = [values_of(schema()) | schema.defaults], [general, from_command]
    if "data.train_files" not in general | from_command:
        if schema.quick_start is None:
            raise ConfigError("Set data.train_files to the files to train on.")
        run_name = ("trainer.experiment_name", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        layers.append(_layer(schema, [*_read(schema.quick_start), run_name], notices))
        chosen.insert(1, _layer(schema, small, notices))
        notices.append("data.train_files is not set, so the quick-start preset fills every key that you did not set.")
    if (preset := _merge(chosen).get("algorithm.algorithm_type")) and str(preset) in ALGORITHM_TYPES:
        layers.append(_layer(schema, ALGORITHM_TYPES.get(str(preset)).items(), notices))
    values = _merge([*layers, *chosen])
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.create(nest(values)), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"{getattr(error, 'full_key', 'The config')}: {str(error).splitlines()[0]}") from None
    redaction.remember(flatten(tree))
    config = build(schema, tree)
    config.notices = notices
    if not config.data.train_files:
        otherwise = ", or leave the key out to run the quick start" if schema.quick_start else ""
        raise ConfigError(f"data.train_files is empty. Name the files{otherwise}.")
    config.check()
    return config


def _merge(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """A layer that empties a dictionary, or picks another function, also drops the entries or arguments below it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        dropped = [f"{name}." for name in layer]
        dropped += [f"{name}_args." for name, value in layer.items() if merged.get(name, value) != value]
        merged = {name: value for name, value in merged.items() if not name.startswith(tuple(dropped))} | layer
    return merged


def to_yaml(config: Config) -> str:
    """Text from which `load_config` gives the same config, but for its secrets."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(redaction.without_secrets(nest(values_of(config)))))


def import_external_modules() -> None:
    """Import the comma-separated modules that `HYBRIDRL_USE_EXTERNAL_MODULES` names, for what they register."""
    for name in filter(None, map(str.strip, os.environ.get("HYBRIDRL_USE_EXTERNAL_MODULES", "").split(","))):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ConfigError(f"HYBRIDRL_USE_EXTERNAL_MODULES: cannot import {name} ({error}).") from None


def _parse(schema: type[Config], overrides: Sequence[str]) -> tuple[list[Path], list[Setting]]:
    flags: dict[str, str] = {}
    settings: list[Setting] = []
    parser, words = OverridesParser.create(), iter(overrides)
    for word in words:
        if match := re.fullmatch(r"(?:--config-|-c)(p|n|d)(?:ath|ame|ir)?(?:=(.*))?", word):
            flags["name" if match[1] == "n" else "path"] = next(words, "") if match[2] is None else match[2]
            continue
        name, equals, text = word.partition("=")
        if not equals or not re.fullmatch(r"\+{0,2}\w[\w.-]*", name):
            raise ConfigError(f"Cannot read {word!r}: an override is written key=value.")
        try:
            override = parser.parse_override(word)
        except HydraException:
            if text.startswith(("[", "{", "'", '"')) and not text.startswith(("{%", "{{")):
                raise ConfigError(
                    f"Cannot read the value of {name}: {text!r}. Check its brackets and quotes."
                ) from None
            settings.append((name.lstrip("+"), text))  # Text that Hydra wants quoted, such as a path with accents.
            continue
        if override.is_sweep_override():
            raise ConfigError(f"{word} lists several values. Write a list as [a,b], or quote text that has commas.")
        value: Any = override.value()
        if name.endswith(".rollout.stop"):  # Hydra has no escape for the commonest stop string.
            value = [
                re.sub(r"\\n(?![a-z])", "\n", str(item))
                for item in (value if isinstance(value, list) else [value])
                if item is not None
            ]
        settings += flatten(_Number(value, text) if type(value) in (int, float) else value, override.key_or_group)
    if not flags:
        return [], settings
    if (name := flags.get("name", "").removesuffix(".yaml")) in schema.verl_configs:
        return [], [*schema.verl_configs[name].items(), *settings]
    file = Path(flags.get("path", ""), flags.get("name", "config")).expanduser()
    return [file if file.suffix.lower() in (".yaml", ".yml") else Path(f"{file}.yaml")], settings


def _read(file: Path) -> list[Setting]:
    return list(flatten(read_yaml(file)))


def read_yaml(file: Path) -> dict[Any, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than the {MAX_FILE_BYTES} bytes that a config may have.")
        with file.open("rb") as stream:  # As bytes, YAML finds the encoding itself.
            tree = OmegaConf.to_container(OmegaConf.load(stream))
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"Cannot read the config {file}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{file} must hold sections of keys.")
    return tree


def _layer(schema: type[Config], settings: Iterable[Setting], notices: list[str]) -> dict[str, Any]:
    keys = keys_of(schema)
    open_ended = tuple(f"{name}." for name, key in keys.items() if get_origin(key.type) is dict)

    def known(name: str) -> bool:
        return name in keys or name.startswith(open_ended)

    layer = {}
    for written, raw in settings:
        value = raw.value if isinstance(raw, _Number) else raw
        if (translated := translate(written, value, known, notices, schema.fates)) is None:
            continue
        name, value = translated
        if isinstance(raw, _Number) and name in keys and str in (keys[name].type, *get_args(keys[name].type)):
            value = raw.text
        if isinstance(value, str) and name.endswith("path"):  # A shell leaves the ~ after a dotted key.
            value = os.path.expanduser(value)
        if known(name):
            layer[name] = value
        elif inside := [key for key in keys if key.startswith(f"{name}.")]:
            if value not in (None, {}):
                raise ConfigError(f"{name} is a section. Set a key in it, such as {inside[0]}.")
        else:
            same_ending = [key for key in keys if key.endswith(f".{name}")]
            hint = f" Did you mean {same_ending[0]}?" if same_ending else did_you_mean(name, keys)
            raise ConfigError(f"Unknown key {written}.{hint}")
    return layer
