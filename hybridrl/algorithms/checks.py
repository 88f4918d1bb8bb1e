"""Algorithm settings that are each valid but cannot work together."""

from collections.abc import Callable, Collection
from typing import Any

from hybridrl.algorithms.advantages import estimator_inputs, gdpo_weights
from hybridrl.algorithms.config import ActorLossConfig, AlgoConfig, RolloutCorrectionConfig
from hybridrl.algorithms.kl import get_kl_estimator
from hybridrl.algorithms.losses.policy import dro_beta
from hybridrl.algorithms.registries import (
    ADV_ESTIMATORS,
    ENTROPY_LOSSES,
    KL_ESTIMATORS,
    POLICY_LOSSES,
    SAMPLING_STRATEGIES,
)
from hybridrl.algorithms.rollout_correction import rejection_rules, weight_bounds
from hybridrl.algorithms.sampling import strategy_name
from hybridrl.errors import ConfigError, did_you_mean
from hybridrl.runtime.registry import named_parameters, takes_any_keyword

_ACTOR = "actor_rollout_ref.actor"

# What each kind of registered function is offered. Any other argument must come from its `_args` key.
_ESTIMATOR_INPUTS = (
    *("token_level_rewards", "response_mask", "index", "values", "reward_baselines", "old_log_probs"),
    *("ref_log_prob", "sum_pi_squared", "rollout_is_weights", "gamma", "lam", "norm_adv_by_std_in_grpo", "config"),
    "reward_parts",
)

_POLICY_LOSS_INPUTS = (
    *("old_log_prob", "log_prob", "advantages", "response_mask", "loss_agg_mode", "config", "rollout_is_weights"),
)


def validate(
    algorithm: AlgoConfig, actor: ActorLossConfig, rollout_n: int, max_response_length: int | None = None
) -> None:
    """Refuse settings that are each valid but cannot work together."""
    _check_groups(algorithm, rollout_n)
    _check_rewards(algorithm, max_response_length)
    _check_rollout_correction(algorithm.rollout_correction)
    _check_actor(actor)
    estimator = ADV_ESTIMATORS.get(algorithm.adv_estimator)
    _check_args("algorithm.adv_estimator", estimator, algorithm.adv_estimator_args, _ESTIMATOR_INPUTS, passes_all=False)
    if algorithm.extra and getattr(estimator, "__module__", None) == estimator_inputs.__module__:  # Built in.
        name = next(iter(algorithm.extra))
        raise ConfigError(
            f"Unknown key algorithm.{name}: only an estimator of your own could read it."
            f"{did_you_mean(name, vars(algorithm))}"
        )
    if algorithm.adv_estimator == "gdpo":
        gdpo_weights(*map(algorithm.adv_estimator_args.get, ("reward_keys", "reward_weights")))


def _check_args(
    key: str, function: Callable[..., Any], args: dict[str, Any], supplied: Collection[str], passes_all: bool = True
) -> None:
    free = {name: p for name, p in named_parameters(function).items() if name not in supplied}
    takes_any = takes_any_keyword(function)
    if (
        passes_all
        and not takes_any
        and (lacking := [name for name in supplied if name not in named_parameters(function)])
    ):
        raise ConfigError(f"The chosen {key} must take the argument {lacking[0]!r}, or **kwargs.")
    for name in args:
        if name in supplied or not (takes_any or name in free):
            raise ConfigError(
                f"{key}_args.{name} is not a free argument of the chosen {key}.{did_you_mean(name, free)} "
                f"It takes: {', '.join(free) or 'none'}."
            )
    for name, parameter in free.items():
        if parameter.default is parameter.empty and name not in args:
            raise ConfigError(f"The chosen {key} needs the argument {name!r}: set {key}_args.{name}.")


def _check_kl_args(key: str, name: str, args: dict[str, Any]) -> None:
    estimator = get_kl_estimator(name if name in KL_ESTIMATORS else name.removesuffix("+"))
    _check_args(key, estimator, args, list(named_parameters(estimator))[:2])


def _check_groups(algorithm: AlgoConfig, rollout_n: int) -> None:
    strategy = strategy_name(algorithm)
    if algorithm.filter_groups.enable and strategy != "filter":
        raise ConfigError(f"algorithm.filter_groups.enable and algorithm.sampling_strategy={strategy} conflict.")
    if strategy is not None:
        supplied = ("index", "scores", "num_groups", "generator")
        function = SAMPLING_STRATEGIES.get(strategy)
        _check_args("algorithm.sampling_strategy", function, algorithm.sampling_strategy_args, supplied)
    if rollout_n > 1:
        return
    if ADV_ESTIMATORS.has_trait(algorithm.adv_estimator, "needs_groups"):
        culprit = f"algorithm.adv_estimator={algorithm.adv_estimator}"
    elif strategy is not None and SAMPLING_STRATEGIES.has_trait(strategy, "needs_groups"):
        by_switch = algorithm.filter_groups.enable
        culprit = "algorithm.filter_groups.enable" if by_switch else f"algorithm.sampling_strategy={strategy}"
    else:
        return
    raise ConfigError(
        f"{culprit} compares the samples of a prompt with each other, so it learns nothing from "
        f"actor_rollout_ref.rollout.n={rollout_n}. Set actor_rollout_ref.rollout.n to 2 or more."
    )


def _check_rewards(algorithm: AlgoConfig, max_response_length: int | None) -> None:
    if algorithm.use_kl_in_reward:
        if not algorithm.uses_exact_kl:
            _check_kl_args("algorithm.kl_penalty", algorithm.kl_penalty, algorithm.kl_penalty_args)
        if algorithm.kl_ctrl.type == "adaptive" and algorithm.kl_ctrl.kl_coef == 0:
            raise ConfigError("algorithm.kl_ctrl.type=adaptive multiplies algorithm.kl_ctrl.kl_coef, so 0 stays 0.")
    if algorithm.use_score_norm and not algorithm.use_score_scaling:
        raise ConfigError("algorithm.use_score_norm needs algorithm.use_score_scaling=True.")
    if algorithm.whiten_rewards and (
        ADV_ESTIMATORS.has_trait(algorithm.adv_estimator, "needs_groups")
        or "reward_baselines" in estimator_inputs(algorithm)
    ):
        raise ConfigError(
            "algorithm.whiten_rewards shifts every token's reward, which "
            f"algorithm.adv_estimator={algorithm.adv_estimator} would read as a reward for length. "
            "Use algorithm.use_score_scaling instead."
        )
    overlong = algorithm.overlong_buffer
    if overlong.enable and not 0 < overlong.len <= (overlong.max_resp_len or max_response_length or overlong.len):
        raise ConfigError(
            f"algorithm.overlong_buffer.len={overlong.len} must be between 1 and "
            f"{'its max_resp_len' if overlong.max_resp_len else 'data.max_response_length'}."
        )


def _check_rollout_correction(correction: RolloutCorrectionConfig) -> None:
    weight_bounds(correction)
    rejection_rules(correction)
    if correction.bypass_mode and ((correction.rollout_is and not correction.is_reinforce) or correction.rollout_rs):
        raise ConfigError(
            "algorithm.rollout_correction.bypass_mode takes the rollout for the old policy, which leaves no gap for "
            "algorithm.rollout_correction.rollout_is or rollout_rs to measure. Use one or the other."
        )


def _check_actor(actor: ActorLossConfig) -> None:
    loss = actor.policy_loss
    key = f"{_ACTOR}.policy_loss"
    _check_args(f"{key}.loss_mode", POLICY_LOSSES.get(loss.loss_mode), loss.loss_mode_args, _POLICY_LOSS_INPUTS)
    if loss.loss_mode == "dro":
        dro_beta(actor)
    if loss.loss_mode == "clip_cov" and loss.clip_cov_lb >= loss.clip_cov_ub:
        raise ConfigError(f"{key}.clip_cov_lb must be below {key}.clip_cov_ub.")
    if actor.entropy_coeff:
        supplied = ("entropy", "response_mask", "loss_agg_mode", "config")
        function = ENTROPY_LOSSES.get(actor.entropy_loss_type)
        _check_args(f"{_ACTOR}.entropy_loss_type", function, actor.entropy_loss_type_args, supplied)
    if actor.use_kl_loss and not actor.uses_exact_kl:
        _check_kl_args(f"{_ACTOR}.kl_loss_type", actor.kl_loss_type, actor.kl_loss_type_args)
