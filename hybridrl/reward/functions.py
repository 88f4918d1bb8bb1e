"""Reward functions by data source, and how one is called."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hybridrl.errors import did_you_mean
from hybridrl.reward.scorers import code, exact_match, gsm8k, maths, quickstart
from hybridrl.reward.scores import RewardError
from hybridrl.runtime.registry import Registry, named_parameters, takes_any_keyword

RewardFunction = Callable[..., Any]
F = TypeVar("F", bound=RewardFunction)

REWARD_FUNCTIONS: Registry[RewardFunction] = Registry("reward function")
_BUILT_IN: dict[RewardFunction, str] = {
    quickstart.compute_score: "quickstart",
    gsm8k.compute_score: "openai/gsm8k gsm8k",
    maths.score_math: "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500",
    maths.score_dapo: "math_dapo math math_dapo_reasoning aime*",
    maths.score_numina: "numina_aops_forum numina_synthetic_math numina_amc_aime numina_synthetic_amc numina_cn_k12 "
    "numina_olympiads",
    maths.score_geometry: "hiyouga/geometry3k",
    exact_match.compute_score: "searchR1_*",
    code.compute_score: "codecontests apps codeforces taco",
}
for _function, _names in _BUILT_IN.items():
    for _name in _names.split():
        REWARD_FUNCTIONS.register(_name, _function)


def register_reward_function(name: str) -> Callable[[F], F]:
    """Decorate the function that scores rows whose data source is `name`. A final `*` stands for any ending."""
    return REWARD_FUNCTIONS.register(name)


def function_for(data_source: str) -> RewardFunction:
    """The function of that very name, or else of the longest pattern that fits."""
    patterns = (f"{data_source[:end]}*" for end in range(len(data_source), -1, -1))
    for name in itertools.chain([data_source], patterns):
        if name in REWARD_FUNCTIONS:
            return REWARD_FUNCTIONS.get(name)
        if reason := REWARD_FUNCTIONS.lost.get(name.lower()):
            raise RewardError(
                f"The reward function registered as {name!r} cannot be sent to a scoring process ({reason}). "
                "Put it in a file, and set custom_reward_function.path."
            )
    known = REWARD_FUNCTIONS.list_available()
    raise RewardError(
        f"No reward function is registered for the data source {data_source!r}.{did_you_mean(data_source, known)} "
        f"Set custom_reward_function.path to a Python file with yours, or use one of: {', '.join(known)}."
    )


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


def takes_batches(function: RewardFunction) -> bool:
    """As TRL's functions do, and those of verl's manager `batch`."""
    return bool({"completions", "completion_ids", "prompts", "solution_strs"} & named_parameters(function).keys())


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
