"""The roles: each a thin `Worker` over an engine."""

from hybridrl.workers.actor_rollout import ActorRolloutWorker
from hybridrl.workers.base import TrainedWorker
from hybridrl.workers.critic import CriticWorker
from hybridrl.workers.ref_policy import RefPolicyWorker
from hybridrl.workers.reward_model import RewardModelWorker
from hybridrl.workers.rollout import RolloutWorker

__all__ = [
    "ActorRolloutWorker",
    "CriticWorker",
    "RefPolicyWorker",
    "RewardModelWorker",
    "RolloutWorker",
    "TrainedWorker",
]
