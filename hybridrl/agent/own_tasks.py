"""The rows of loops that make their own tasks."""

import itertools
from collections.abc import Iterable, Sized
from contextlib import closing
from typing import Any

from hybridrl.agent.catalog import Loops
from hybridrl.agent.environments.base import NO_PROMPT
from hybridrl.config import Config, ConfigError
from hybridrl.config.identity import digest
from hybridrl.config.sections.data import LOOP_SOURCE, DataConfig
from hybridrl.data.readers import check_record
from hybridrl.data.readers.table import MadeRows

# Taken from a generator, unless data.train_max_samples and data.val_max_samples say otherwise. They do not follow the
# run's length, which a resume may change.
TRAINING_TASKS, VALIDATION_TASKS = 10_000, 128
_VALIDATION_SEED = 0  # Validation has the same rows under every seed, so that runs can be compared.
_DRAWS_FOR_A_TASK = 10

Rows = list[dict[str, Any]]


def make_tasks(config: Config, wanted: Iterable[tuple[str, str]]) -> MadeRows:
    """Check the run's loops, and make the rows of each `loop:NAME` and split."""
    data, wanted = config.data, list(wanted)
    seed = config.trainer.seed if data.seed is None else data.seed
    names = {entry: entry.removeprefix(LOOP_SOURCE).lower() for entry, _ in wanted}
    made = {}
    with closing(Loops(config)) as loops:
        for name in names.values():
            loops.loop(name)
        loops.check()
        for entry, name in names.items():
            taken: set[str] = set()
            held_out = _draw(loops, name, "val", _VALIDATION_SEED, data.val_max_samples, taken)
            if (entry, "val") not in wanted and isinstance(
                loops.loop(name).tasks("val", 0, **loops.arguments(name)), Sized
            ):
                taken.clear()  # A list may be all that there is.
            for split in (split for its, split in wanted if its == entry):
                rows = held_out if split == "val" else _draw(loops, name, split, seed, data.train_max_samples, taken)
                if not rows:
                    raise ConfigError(
                        f"The loop {name} made no validation task. Set data.val_files=[] to do without."
                        if split == "val"
                        else f"The loop {name} made no training task beyond its {len(held_out)} for validation. Let it "
                        "make a wider range of tasks, or a list of other rows for each split."
                    )
                made[entry, split] = [_completed(row, name, data) for row in rows]
    return made


def _draw(loops: Loops, name: str, split: str, seed: int, limit: int, taken: set[str]) -> Rows:
    """Tasks that are not `taken`. Validation's become so."""
    tasks = loops.loop(name).tasks(split, seed, **loops.arguments(name))
    if tasks is None:
        raise ConfigError(
            f"The loop {name} makes no tasks of its own. Set data.train_files to your data files, or to "
            "builtin:quickstart/train for the quick start's prompts."
        )
    if isinstance(tasks, Sized):  # The data set picks from all of them, as from a file.
        limit = len(tasks)
    elif limit <= 0:
        limit = VALIDATION_TASKS if split == "val" else TRAINING_TASKS
    drawn = itertools.islice(tasks, _DRAWS_FOR_A_TASK * (limit + len(taken)))  # All may be taken.
    rows: Rows = []
    for row in drawn:
        if (identity := _identity(check_record(row, LOOP_SOURCE + name))) not in taken:
            rows.append(row)
            if split == "val":
                taken.add(identity)
            if len(rows) == limit:
                break
    return rows


def _identity(row: dict[str, Any]) -> str:
    return digest(row.get("task_id", row))


def _completed(row: dict[str, Any], name: str, data: DataConfig) -> dict[str, Any]:
    """Under the names that the run's other files have for these columns."""
    own = {data.prompt_key: row.get("prompt") or NO_PROMPT, data.reward_fn_key: row.get("data_source") or name}
    rest = {column: value for column, value in row.items() if column not in ("prompt", "data_source", "task_id")}
    return own | rest | {data.agent_key: name}
