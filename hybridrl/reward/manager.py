"""Reward managers: from a generated batch to its rule-based scores."""

import functools
import math
import threading
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridrl.reward.functions import RewardFunction, default_compute_score
from hybridrl.reward.in_process import Caller, RewardFunctions
from hybridrl.reward.pool import RewardPool
from hybridrl.reward.pool.loading import load_function
from hybridrl.reward.scores import Score, ScoreRequest
from hybridrl.runtime.registry import Registry
from hybridrl.runtime.source_code import read_sources

if TYPE_CHECKING:
    from hybridrl.protocol import DataProto
    from hybridrl.reward.chat_client import ChatClient
    from hybridrl.reward.config import RewardConfig


class Rewards(NamedTuple):
    """What a reward manager returns."""

    scores: Any
    """A number for each row, or a `(rows, time)` tensor of rewards per token. NaN marks a row that failed."""
    parts: Sequence[Mapping[str, float]] | None = None
    """For each row, further numbers to log."""


class RewardManager:
    """Subclass this and register the class, to score whole batches or to give rewards per token.

    A run may call it from several threads. They take turns, unless the class that defines `__call__` is declared with
    `thread_safe=True`. It returns `Rewards`, or as in verl a tensor, or a dictionary with `reward_tensor` and
    `reward_extra_info`. Its `__init__` may also be verl's, which takes `tokenizer`, `num_examine` and `compute_score`.

    Attributes:
        tokenizer: The actor's. None in `hybridrl eval`.
        compute_score: The function of `custom_reward_function` with its arguments, or else `default_compute_score`.
    """

    def __init_subclass__(cls, thread_safe: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if thread_safe or not (call := vars(cls).get("__call__")):
            return

        @functools.wraps(call)
        def in_turn(self: RewardManager, *args: Any, **kwargs: Any) -> Rewards:
            with _turn_of(self):
                return call(self, *args, **kwargs)

        cls.__call__ = in_turn  # type: ignore[method-assign]

    # Whether a row's score depends on its task and `response_text` alone. Then it is scored as soon as it is finished.
    scores_rows_apart = False
    # After `wait_ready`, the data sources whose scores read a ground truth. Files of theirs without one are refused.
    sources_with_truth: Container[str] = ()

    # Whether it reads the column `row`, which holds each task's columns as its file has them.
    reads_rows = False
    tokenizer: Any = None

    def __init__(self, config: "RewardConfig", sources: set[str]) -> None:
        self.config = config

    @functools.cached_property
    def compute_score(self) -> RewardFunction:
        return users_function(self.config)

    def __call__(self, batch: "DataProto") -> Rewards:
        raise NotImplementedError

    def wait_ready(self) -> None:
        """Raise now, before any model loads, if scoring cannot work."""

    def use_auxiliary(self, models: Mapping[str, "ChatClient"]) -> None:
        """Called with the run's auxiliary models, once they are served."""

    def close(self) -> None:
        """Free what the manager holds."""


def users_function(config: "RewardConfig") -> RewardFunction:
    """Loaded in this process."""
    custom = config.custom_reward_function
    if not custom.path:
        return default_compute_score
    path = Path(custom.path).expanduser().absolute()
    function = load_function(path, custom.name, read_sources(str(path)))
    return functools.update_wrapper(functools.partial(function, **custom.reward_kwargs), function)


def _turn_of(manager: RewardManager) -> "threading.RLock":
    return vars(manager).setdefault("_turn", threading.RLock())  # Made late: a subclass need not call our `__init__`.


REWARD_MANAGERS: Registry[type[RewardManager]] = Registry("reward manager")
register_reward_manager = REWARD_MANAGERS.register


@register_reward_manager("batch")
class BatchRewardManager(RewardManager):
    """Calls reward functions on the driver, one that takes batches once for all responses."""

    reads_rows = True

    def __init__(self, config: "RewardConfig", sources: set[str], functions: RewardFunctions | None = None) -> None:
        super().__init__(config, sources)
        self.caller = Caller(functions or RewardFunctions([self.compute_score]), config)

    def __call__(self, batch: "DataProto") -> Rewards:
        return _rewards(self.caller(batch))

    def close(self) -> None:
        self.caller.close()


@register_reward_manager("naive")
class FunctionRewardManager(RewardManager, thread_safe=True):
    """Calls the reward function on each response, in a pool of processes."""

    @property
    def scores_rows_apart(self) -> bool:  # type: ignore[override]
        return type(self).__call__ is FunctionRewardManager.__call__  # A subclass may compare rows.

    def __init__(self, config: "RewardConfig", sources: set[str]) -> None:
        super().__init__(config, sources)
        self.pool = RewardPool(config, sources)

    def __call__(self, batch: "DataProto") -> Rewards:
        columns = (batch[name] for name in ("data_source", "response_text", "reward_model", "extra_info", "origin"))
        requests = [
            ScoreRequest(source, text, reward_model["ground_truth"], extra_info, origin)
            for source, text, reward_model, extra_info, origin in zip(*columns, strict=True)
        ]
        return _rewards(self.pool.score(requests))

    def wait_ready(self) -> None:
        self.pool.wait_ready()
        self.sources_with_truth = self.pool.sources_with_truth

    def close(self) -> None:
        self.pool.close()


def _rewards(scores: list[Score]) -> Rewards:
    return Rewards([math.nan if score.value is None else score.value for score in scores], [s.parts for s in scores])
