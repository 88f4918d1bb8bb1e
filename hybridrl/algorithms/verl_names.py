"""The built-in estimators, under the names and with the arguments that verl's recipes use."""

import enum
from typing import Any

from torch import Tensor

import hybridrl.algorithms.advantages as advantages
from hybridrl.algorithms.advantages import Estimate, Index


class AdvantageEstimator(enum.StrEnum):
    """Each member equals its value of `algorithm.adv_estimator`."""

    GAE = enum.auto()
    GRPO = GRPO_VECTORIZED = "grpo"
    GRPO_PASSK = enum.auto()
    GDPO = enum.auto()
    GPG = enum.auto()
    OPO = enum.auto()
    REMAX = enum.auto()
    RLOO = RLOO_VECTORIZED = "rloo"
    REINFORCE_PLUS_PLUS = enum.auto()
    REINFORCE_PLUS_PLUS_BASELINE = enum.auto()
    OPTIMAL_TOKEN_BASELINE = enum.auto()
    TIR_OPTIMAL_TOKEN_BASELINE = enum.auto()


def _taking_epsilon(estimator: Any) -> Any:
    """verl's take one, though they divide by no deviation."""

    def compute(
        token_level_rewards: Tensor, response_mask: Tensor, index: Index, epsilon: float = 1e-6, **others: Any
    ) -> Estimate:
        read = {name: others[name] for name in ("f_norm", "config") if name in others}
        return estimator(token_level_rewards, response_mask, index, **read)

    compute.__doc__ = estimator.__doc__
    return compute


compute_gae_advantage_return = advantages.gae
compute_grpo_outcome_advantage = advantages.grpo
compute_grpo_passk_outcome_advantage = advantages.grpo_passk
compute_remax_outcome_advantage = advantages.remax
compute_reinforce_plus_plus_outcome_advantage = advantages.reinforce_plus_plus
compute_optimal_token_baseline_advantage = advantages.optimal_token_baseline
compute_rloo_outcome_advantage = _taking_epsilon(advantages.rloo)
compute_opo_outcome_advantage = _taking_epsilon(advantages.opo)
compute_gpg_outcome_advantage = _taking_epsilon(advantages.gpg)
compute_reinforce_plus_plus_baseline_outcome_advantage = _taking_epsilon(advantages.reinforce_plus_plus_baseline)
