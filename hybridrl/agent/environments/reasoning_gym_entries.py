"""A reasoning-gym task's entries as text. As a program, which imports nothing of ours, it prints them."""

import contextlib
import itertools
import json
import random
import sys
from collections.abc import Iterator
from typing import Any

AT_A_TIME = 500  # Some generators prepare as many entries as their size says.


def entries(name: str, kwargs: dict[str, Any], seed: int) -> Iterator[str]:
    import reasoning_gym

    for start in itertools.count(seed, AT_A_TIME):
        generator = reasoning_gym.create_dataset(name, seed=start, size=AT_A_TIME, **kwargs)
        yield from (repr(_plain(generator[number])) for number in range(AT_A_TIME))


def _plain(value: Any) -> Any:
    """For `ast.literal_eval`. JSON, or a row's cells, would lose tuples and nulls, on which scorers depend."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in (int, float, bool, type(None)) else str(value)


if __name__ == "__main__":
    name, kwargs, seed = json.loads(sys.argv[1])
    random.seed(seed)
    output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for entry in entries(name, kwargs, seed):
            print(entry, file=output, flush=True)
