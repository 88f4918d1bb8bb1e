"""What the environments' loops have in common."""

import itertools
import math
import random
from collections.abc import Container, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from hybridrl.agent.episode import Episode
from hybridrl.data import Task

LOOP_ARGS = "actor_rollout_ref.rollout.agent.loop_args"
NO_PROMPT = "(The environment opens the episode.)"  # A row must have a prompt. The policy never sees this one.
_VALIDATION_SEEDS = 2**24


def first_seed(split: str, seed: int) -> int:
    """Counting up from it, the splits never meet, and the seeds fit into 31 bits."""
    return 0 if split == "val" else random.Random(seed).randrange(_VALIDATION_SEEDS, 2**30)


def seeded_tasks(split: str, seed: int) -> Iterator[dict[str, Any]]:
    """For an environment in which a task is a seed for `reset`."""
    return ({"extra_info": {"reset_seed": number}} for number in itertools.count(first_seed(split, seed)))


def reset_seed(task: Task, group_seed: int) -> int:
    return int(task.extra_info.get("reset_seed", group_seed % 2**32))


def opening(task: Task, observation: str) -> list[Any]:
    """The row's prompt, and then the first observation."""
    messages: list[Any] = list(task.raw_prompt)
    own = messages.pop()["content"] if messages[-1]["role"] == "user" else ""  # Many templates want roles to alternate.
    text = "\n\n".join(part for part in (own, observation) if part and part != NO_PROMPT)
    return [*messages, {"role": "user", "content": text}]


def kwargs_of(name: str, kwargs: Mapping[str, Any] | None, names: Container[str]) -> dict[str, Any]:
    """Those for every environment of a mix, and those under this one's name."""
    kwargs = kwargs or {}
    apart = {key: value for key, value in kwargs.items() if key in names and isinstance(value, Mapping)}
    return {key: value for key, value in kwargs.items() if key not in apart} | dict(apart.get(name, {}))


def report(episode: Episode, values: Any) -> None:
    """Log the numbers among an environment's values as `agent/env/NAME/mean`. An episode's latest count."""
    for name, value in values.items() if isinstance(values, Mapping) else ():
        if isinstance(value, Real | np.bool_) and math.isfinite(value):
            episode.metrics[f"env/{name}"] = float(value)
