"""Reward managers: from a generated batch to its rule-based scores."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridrl.registry import Registry
from hybridrl.reward.pool import RewardPool
from hybridrl.reward.scores import ScoreRequest

if TYPE_CHECKING:
    from hybridrl.protocol import DataProto
    from hybridrl.reward.chat_client import ChatClient
    from hybridrl.reward.config import RewardConfig


class Rewards(NamedTuple):
    scores: Any
    """A number for each row, or a `(rows, time)` tensor of rewards per token. NaN marks a row that failed."""
    parts: Sequence[Mapping[str, float]] | None = None
    """For each row, further numbers to log."""


class RewardManager:
    """Subclass this and register the class, to score whole batches or to give rewards per token."""

    def __init__(self, config: "RewardConfig", sources: set[str]) -> None:
        self.config = config

    def __call__(self, batch: "DataProto") -> Rewards:
        raise NotImplementedError

    def wait_ready(self) -> None:
        """Raise now, before any model loads, if scoring cannot work."""

    def use_auxiliary(self, models: Mapping[str, "ChatClient"]) -> None:
        """Called with the run's auxiliary models, once they are served."""

    def close(self) -> None:
        """Free what the manager holds."""


REWARD_MANAGERS: Registry[type[RewardManager]] = Registry("reward manager")
register_reward_manager = REWARD_MANAGERS.register


@register_reward_manager("naive")
class FunctionRewardManager(RewardManager):
    """Calls the reward function on each response, in a pool of processes."""

    def __init__(self, config: "RewardConfig", sources: set[str]) -> None:
        super().__init__(config, sources)
        self._pool = RewardPool(config, sources)

    def __call__(self, batch: "DataProto") -> Rewards:
        columns = (batch[name] for name in ("data_source", "response_text", "reward_model", "extra_info", "origin"))
        requests = [
            ScoreRequest(source, text, reward_model["ground_truth"], extra_info, origin)
            for source, text, reward_model, extra_info, origin in zip(*columns, strict=True)
        ]
        scores = self._pool.score(requests)
        return Rewards([math.nan if s.value is None else s.value for s in scores], [s.parts for s in scores])

    def wait_ready(self) -> None:
        self._pool.wait_ready()

    def close(self) -> None:
        self._pool.close()
