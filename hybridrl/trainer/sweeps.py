"""Hydra's `--multirun`: a run for each combination of values, one after the other, and a report on them all."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from hybridrl.checkpoint.records import METRICS
from hybridrl.config import Config, ConfigError
from hybridrl.errors import HybridRLError
from hybridrl.runtime import redaction
from hybridrl.runtime.console import say
from hybridrl.runtime.files import require_replaceable, write_text
from hybridrl.tracking.report.page import MARK, render
from hybridrl.tracking.report.runs import read_runs

MAX_RUNS = 1000
_NAMES = ("trainer.default_local_dir", "trainer.experiment_name")
# What no two runs may share, and what joins a run's label to it.
_PLACES: dict[str, str | None] = {
    **{f"trainer.{name}_dir": "/" for name in ("default_local", "default_hdfs", "rollout_data", "validation_data")},
    **dict.fromkeys(("trainer.experiment_name", "trainer.push_to_hub", "trainer.timeline_file", "buffer.path"), "-"),
    "buffer.url": None,
}


def _choices(word: str) -> list[str] | None:
    """The overrides that a word sweeps over, if it does."""
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:  # `load_config` reads it, or says why not.
        return None
    if not override.is_sweep_override():
        return None
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise ConfigError(f"{word} has no list of values. Write a,b,c or range(start,stop,step).")
    key, _, text = word.partition("=")
    # A plain list keeps its spelling, since for a key that takes text 1.10 is not 1.1.
    values = text.split(",") if re.fullmatch(r"[\w./+,-]+", text) else override.sweep_string_iterator()
    return [f"{key}={value}" for value in dict.fromkeys(itertools.islice(values, MAX_RUNS + 1))]


def _label(words: Sequence[str]) -> str:
    """A folder's name. It follows from the values alone, so a sweep that is started again resumes each run."""
    keys, _, values = zip(*(word.lstrip("+").partition("=") for word in words), strict=True)
    ends = [key.rpartition(".")[2] for key in keys]
    text = ",".join(
        f"{end if ends.count(end) == 1 else key}={v}" for key, end, v in zip(keys, ends, values, strict=True)
    )
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", redaction.hide(text))[:120]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def expand(argv: Sequence[str], load: Callable[[Sequence[str]], Config]) -> dict[str, Config]:
    """Every run's config by its label. A value that is wrong shows before any run starts."""
    swept = {place: choices for place, word in enumerate(argv) if (choices := _choices(word)) is not None}
    combinations = list(itertools.islice(itertools.product(*swept.values()), MAX_RUNS + 1))
    if not swept or not 0 < len(combinations) <= MAX_RUNS:
        raise ConfigError(f"-m takes keys with several values, such as trainer.seed=1,2, for 1 to {MAX_RUNS} runs.")
    lines = [list((dict(enumerate(argv)) | dict(zip(swept, own, strict=True))).values()) for own in combinations]
    configs, labels = list(map(load, lines)), list(map(_label, combinations))
    # The quick start names a run by the time, which differs between these.
    timed = re.fullmatch(r"\d{8}-\d{6}-\d+", configs[0].trainer.experiment_name)
    places = [config.loaded for config in configs]
    for key, joint in _PLACES.items():
        values = [own.get(key) for own in places]
        if timed and key in _NAMES and not any(word.lstrip("+").startswith(key) for word in combinations[0]):
            values = values[:1] * len(values)
        if len(set(values)) == len(values) or not all(values):
            continue
        if joint is None:
            raise ConfigError(f"The runs of a sweep cannot share {key}. Sweep over it too, or leave it out.")
        for line, label, value in zip(lines, labels, values, strict=True):
            line.append(_override(key, _with_label(key, str(value), joint, label)))
    return dict(zip(labels, map(load, lines), strict=True))


def _with_label(key: str, value: str, joint: str, label: str) -> str:
    if key.endswith("push_to_hub"):  # A repository's name has fewer characters to choose from.
        return f"{value}-{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')}"
    stem, suffix = os.path.splitext(value) if key.endswith(("_file", ".path")) else (value, "")
    return f"{stem.rstrip('/')}{joint}{label}{suffix}"


def _override(key: str, text: str) -> str:
    escaped = re.sub(r"(\\*)'", r"\1\1\\'", text)
    return f"{key}='{escaped}'"


def run_all(configs: dict[str, Config], fit: Callable[[Config], None]) -> None:
    """A run that fails does not end the others. A signal does."""
    folders = [Path(config.trainer.default_local_dir).expanduser().resolve() for config in configs.values()]
    report, failed = Path(os.path.commonpath([folder.parent for folder in folders]), "report.html"), []
    require_replaceable(report, "The sweep's report", "report", MARK)
    try:
        for number, (label, config) in enumerate(configs.items(), 1):
            say(f"sweep    run {number} of {len(configs)}: {label}")
            try:
                fit(config)
            except HybridRLError as error:
                say(f"error: {redaction.hide(str(error))}")
                failed.append(label)
    finally:
        if done := [folder for folder in folders if (folder / METRICS).is_file() and (folder / METRICS).stat().st_size]:
            write_text(report, render(read_runs(done)))
            say(f"The report on {len(done)} runs is in {report}")
    if failed:
        raise HybridRLError(f"{len(failed)} of {len(configs)} runs failed: {'; '.join(failed)}")
