"""Scoring responses. Scoring processes import this package, so it must not import torch, transformers or Hydra."""

from hybridrl.reward import judge as _judge  # noqa: F401  It registers its manager.
from hybridrl.reward.functions import REWARD_FUNCTIONS, default_compute_score, register_reward_function
from hybridrl.reward.manager import REWARD_MANAGERS, RewardManager, Rewards, register_reward_manager
from hybridrl.reward.pool import RewardPool
from hybridrl.reward.scores import RewardError, Score, ScoreRequest

__all__ = [
    "REWARD_FUNCTIONS",
    "REWARD_MANAGERS",
    "RewardError",
    "RewardManager",
    "RewardPool",
    "Rewards",
    "Score",
    "ScoreRequest",
    "default_compute_score",
    "register_reward_function",
    "register_reward_manager",
]
