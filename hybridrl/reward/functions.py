"""Reward functions by data source, and how one is called."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hybridrl.errors import did_you_mean
from hybridrl.registry import Registry, named_parameters, takes_any_keyword
from hybridrl.reward import gsm8k, quickstart
from hybridrl.reward.scores import RewardError

RewardFunction = Callable[..., Any]
F = TypeVar("F", bound=RewardFunction)

REWARD_FUNCTIONS: Registry[RewardFunction] = Registry("reward function")
REWARD_FUNCTIONS.register("openai/gsm8k", gsm8k.compute_score)
REWARD_FUNCTIONS.register("gsm8k", gsm8k.compute_score)
REWARD_FUNCTIONS.register("quickstart", quickstart.compute_score)


def register_reward_function(name: str) -> Callable[[F], F]:
    """Decorate the function that scores rows whose data source is `name`."""
    return REWARD_FUNCTIONS.register(name)


def function_for(data_source: str) -> RewardFunction:
    if data_source not in REWARD_FUNCTIONS and (reason := REWARD_FUNCTIONS.lost.get(data_source.lower())):
        raise RewardError(
            f"The reward function registered as {data_source!r} cannot be sent to a scoring process ({reason}). "
            "Put it in a file, and set custom_reward_function.path."
        )
    if data_source not in REWARD_FUNCTIONS:
        known = REWARD_FUNCTIONS.list_available()
        raise RewardError(
            f"No reward function is registered for the data source {data_source!r}.{did_you_mean(data_source, known)} "
            f"Set custom_reward_function.path to a Python file with yours, or use one of: {', '.join(known)}."
        )
    return REWARD_FUNCTIONS.get(data_source)


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None, **kwargs: Any
) -> Any:
    """Call the function registered for `data_source`. If that is `async`, the result is to be awaited."""
    arguments = dict(
        data_source=data_source, solution_str=solution_str, ground_truth=ground_truth, extra_info=extra_info or {}
    )
    function = function_for(data_source)
    arguments |= kwargs
    return function(**{name: arguments[name] for name in accepted(function, arguments)})


def accepted(function: RewardFunction, names: Iterable[str]) -> list[str]:
    """Those of `names` that `function` takes as keywords."""
    try:
        keywords = _keywords(function)
    except TypeError:  # An instance of a dataclass, say, which has no hash to be cached under.
        keywords = _keywords.__wrapped__(function)
    return [name for name in names if keywords is None or name in keywords]


@functools.lru_cache(maxsize=256)
def _keywords(function: RewardFunction) -> frozenset[str] | None:
    """None stands for any keyword."""
    if takes_any_keyword(function):
        return None
    return frozenset(name for name, p in named_parameters(function).items() if p.kind is not p.POSITIONAL_ONLY)
