"""The maths of RL, on plain tensors. Importing this package registers the built-in estimators and losses."""

from hybridrl.algorithms.advantages import estimate_advantages, estimator_inputs
from hybridrl.algorithms.checks import validate
from hybridrl.algorithms.config import ActorLossConfig, AlgoConfig, CriticLossConfig
from hybridrl.algorithms.groups import Groups
from hybridrl.algorithms.kl import kl_penalty
from hybridrl.algorithms.losses.objectives import ActorLoss, ValueLoss, compute_value_loss, update_verdict
from hybridrl.algorithms.masked import agg_loss, masked_mean, masked_sum, masked_var, masked_whiten
from hybridrl.algorithms.pipeline import AdvantagePipeline
from hybridrl.algorithms.presets import ALGORITHM_TYPES
from hybridrl.algorithms.registries import (
    ADV_ESTIMATORS,
    ENTROPY_LOSSES,
    KL_ESTIMATORS,
    POLICY_LOSSES,
    SAMPLING_STRATEGIES,
    get_adv_estimator_fn,
    get_policy_loss_fn,
    register_adv_est,
    register_policy_loss,
)
from hybridrl.algorithms.sampling import select_rows
from hybridrl.algorithms.schedules import LR_SCHEDULES, lr_factor
from hybridrl.algorithms.verl_names import (
    AdvantageEstimator,
    compute_gae_advantage_return,
    compute_gpg_outcome_advantage,
    compute_grpo_outcome_advantage,
    compute_grpo_passk_outcome_advantage,
    compute_opo_outcome_advantage,
    compute_optimal_token_baseline_advantage,
    compute_reinforce_plus_plus_baseline_outcome_advantage,
    compute_reinforce_plus_plus_outcome_advantage,
    compute_remax_outcome_advantage,
    compute_rloo_outcome_advantage,
)

__all__ = [
    "ADV_ESTIMATORS",
    "ALGORITHM_TYPES",
    "ENTROPY_LOSSES",
    "KL_ESTIMATORS",
    "LR_SCHEDULES",
    "POLICY_LOSSES",
    "SAMPLING_STRATEGIES",
    "ActorLoss",
    "ActorLossConfig",
    "AdvantageEstimator",
    "AdvantagePipeline",
    "AlgoConfig",
    "CriticLossConfig",
    "Groups",
    "ValueLoss",
    "agg_loss",
    "compute_gae_advantage_return",
    "compute_gpg_outcome_advantage",
    "compute_grpo_outcome_advantage",
    "compute_grpo_passk_outcome_advantage",
    "compute_opo_outcome_advantage",
    "compute_optimal_token_baseline_advantage",
    "compute_reinforce_plus_plus_baseline_outcome_advantage",
    "compute_reinforce_plus_plus_outcome_advantage",
    "compute_remax_outcome_advantage",
    "compute_rloo_outcome_advantage",
    "compute_value_loss",
    "estimate_advantages",
    "estimator_inputs",
    "get_adv_estimator_fn",
    "get_policy_loss_fn",
    "kl_penalty",
    "lr_factor",
    "masked_mean",
    "masked_sum",
    "masked_var",
    "masked_whiten",
    "register_adv_est",
    "register_policy_loss",
    "select_rows",
    "update_verdict",
    "validate",
]
