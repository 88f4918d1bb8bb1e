"""The `algorithm` section, and the loss keys of the actor and the critic."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hybridrl.algorithms.kl import is_exact, kl_choices
from hybridrl.algorithms.masked import LOSS_AGG_MODES
from hybridrl.algorithms.presets import ALGORITHM_TYPES
from hybridrl.algorithms.registries import ADV_ESTIMATORS, ENTROPY_LOSSES, POLICY_LOSSES, SAMPLING_STRATEGIES
from hybridrl.errors import ConfigError
from hybridrl.runtime.options import Section, option, section


@dataclass
class KLControlConfig(Section):
    type: str = option("fixed", "Keep `kl_coef`, or steer it towards `target_kl`.", choices=("fixed", "adaptive"))
    kl_coef: float = option(0.001, "Weight of the KL in the reward; the first weight, if adaptive.", at_least=0)
    horizon: int = option(10000, "Responses over which the adaptive weight moves by about 20% at most.", at_least=1)
    target_kl: float = option(0.1, "The KL per token that the adaptive weight aims for.", above=0)


@dataclass
class FilterGroupsConfig(Section):
    enable: bool = option(False, "DAPO's dynamic sampling: the same as `sampling_strategy=filter`.")
    metric: str = option("reward", "What a sampling strategy compares: `reward`, or a part that the scorer returns.")
    max_num_gen_batches: int = option(
        0, "Most batches generated for one step before giving up; 0 or less, a pass over the data."
    )


@dataclass
class OverlongBufferConfig(Section):
    enable: bool = option(False, "Penalise responses that come near `data.max_response_length`.")
    len: int = option(0, "The penalty grows linearly over this many last tokens.", at_least=0)
    penalty_factor: float = option(1.0, "The penalty of a response of full length.", at_least=0)
    max_resp_len: int | None = option(
        None, "That full length, past which the penalty grows on; unset, `data.max_response_length`.", at_least=1
    )


@dataclass
class PFPPOConfig(Section):
    reweight_method: str = option(
        "pow",
        "Draw rows by a power of |score|; only the best and the worst; or the best four times as often as others.",
        choices=("pow", "max_min", "max_random"),
    )
    weight_pow: float = option(2.0, "The power of the `pow` method.", at_least=0)


@dataclass
class RolloutCorrectionConfig(Section):
    rollout_is: str | None = option(
        None, "Weight the policy loss by trainer over rollout probability.", choices=("token", "sequence")
    )
    rollout_is_threshold: float | str = option(2.0, "Cap on a weight; or `low_high`, which zeroes those outside.")
    rollout_is_batch_normalize: bool = option(False, "Scale the weights to a mean of 1 over the step's batch.")
    rollout_rs: str | None = option(None, "Rejection rules, comma-separated: `token_k1`, `seq_mean_k3` and the like.")
    rollout_rs_threshold: float | str | None = option(
        None, "One bound for all rules, or one each, comma-separated. A `k1` rule takes `low_high`."
    )
    bypass_mode: bool = option(False, "Take the rollout's log-probs as the old policy's, which saves a forward pass.")
    loss_type: str = option(
        "ppo_clip",
        "Under `bypass_mode`, `reinforce` is that loss, with each update's own `rollout_is` weights.",
        choices=("ppo_clip", "reinforce"),
    )

    @property
    def is_reinforce(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"


@dataclass
class AlgoConfig(Section):
    """The `algorithm` section, which an estimator gets as `config`."""

    algorithm_type: str | None = option(
        None, "A preset of other keys; what you set beside it wins.", choices=ALGORITHM_TYPES.list_available
    )
    adv_estimator: str = option("gae", "How rewards become advantages.", choices=ADV_ESTIMATORS.list_available)
    adv_estimator_args: dict[str, Any] = option({}, "Extra keyword arguments of the estimator.")
    gamma: float = option(1.0, "Discount per token, for `gae` and `reinforce_plus_plus`.", at_least=0, at_most=1)
    lam: float = option(1.0, "GAE's lambda: 0 trusts the critic, 1 the rewards.", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = option(True, "Divide by the group's standard deviation; off is Dr. GRPO.")
    use_kl_in_reward: bool = option(False, "Subtract the KL to the reference policy from each token's reward.")
    kl_penalty: str = option("kl", "The estimator of the KL in the reward.", choices=kl_choices)
    kl_penalty_args: dict[str, Any] = option({}, "Extra keyword arguments of that estimator.")
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    use_score_scaling: bool = option(False, "Divide scores by their running standard deviation.")
    use_score_norm: bool = option(False, "Also subtract their running mean; needs `use_score_scaling`.")
    score_clip: float | None = option(None, "Clip scores to plus or minus this, after scaling.", above=0)
    whiten_rewards: bool = option(False, "Give the batch's per-token rewards unit variance, keeping their mean.")
    overlong_buffer: OverlongBufferConfig = section(OverlongBufferConfig)
    mask_truncated: bool = option(False, "Leave responses cut off by the length limit out of the losses.")
    sampling_strategy: str | None = option(
        None, "Which generated groups are trained on; unset, all.", choices=SAMPLING_STRATEGIES.list_available
    )
    sampling_strategy_args: dict[str, Any] = option({}, "Extra keyword arguments of the strategy.")
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    use_pf_ppo: bool = option(False, "Resample the batch's rows by score once their advantages are known.")
    pf_ppo: PFPPOConfig = section(PFPPOConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    extra: dict[str, Any] = option({}, "Keys that your own estimator reads from `config`; `+algorithm.x=1` adds one.")

    @property
    def uses_exact_kl(self) -> bool:
        return self.use_kl_in_reward and is_exact(self.kl_penalty)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in vars(self).get("extra", ()):
                raise AttributeError(f"The algorithm section has no key {name!r}. Add it as +algorithm.{name}=...")
            return self.extra[name]

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "algorithm_type" and vars(self).get(name, value) != value:
                raise ConfigError(f"A preset is applied on loading: give load_config algorithm.algorithm_type={value}.")
            if name in vars(self).get("extra", ()):
                self.extra[name] = value
            else:
                super().__setattr__(name, value)


@dataclass
class PolicyLossConfig(Section):
    loss_mode: str = option("vanilla", "The policy loss.", choices=POLICY_LOSSES.list_available)
    loss_mode_args: dict[str, Any] = option({}, "Extra keyword arguments of the loss.")
    clip_cov_ratio: float = option(0.0002, "`clip_cov`: the share of tokens dropped.", above=0, at_most=1)
    clip_cov_lb: float = option(1.0, "`clip_cov`: only tokens whose covariance is above this are dropped.")
    clip_cov_ub: float = option(5.0, "`clip_cov`: only tokens whose covariance is below this are dropped.")
    kl_cov_ratio: float = option(0.0002, "`kl_cov`: the share of tokens penalised.", above=0, at_most=1)
    ppo_kl_coef: float = option(0.1, "`kl_cov`: the weight of the penalty.", at_least=0)
    dro_beta: float | None = option(None, "`dro`: the weight of the pull towards the old policy.", above=0)


@dataclass
class ActorLossConfig(Section):
    """The actor's loss keys, which a policy loss gets as `config`, with the counts in `global_batch_info`."""

    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    clip_ratio: float = option(0.2, "How far the probability ratio may move from 1.", at_least=0)
    clip_ratio_low: float | None = option(None, "How far it may fall; unset, `clip_ratio`.", at_least=0)
    clip_ratio_high: float | None = option(None, "How far it may rise; unset, `clip_ratio`.", at_least=0)
    clip_ratio_c: float = option(3.0, "The ratio's cap under a negative advantage; in DPPO, under any.", above=1)
    tau_pos: float = option(1.0, "`sapo`: how sharply the gate closes under a positive advantage.", above=0)
    tau_neg: float = option(1.05, "`sapo`: how sharply the gate closes under a negative advantage.", above=0)
    loss_agg_mode: str = option("token-mean", "How per-token losses become one number.", choices=LOSS_AGG_MODES)
    loss_scale_factor: int | None = option(
        None, "The divisor of `seq-mean-token-sum-norm`; unset, `data.max_response_length`.", at_least=1
    )
    entropy_coeff: float = option(0.0, "Weight of the entropy bonus.")
    entropy_loss_type: str = option("default", "The form of the entropy bonus.", choices=ENTROPY_LOSSES.list_available)
    entropy_loss_type_args: dict[str, Any] = option({}, "Extra keyword arguments of the entropy loss.")
    use_kl_loss: bool = option(False, "Add the KL to the reference policy to the loss.")
    kl_loss_coef: float = option(0.001, "Weight of the KL loss.", at_least=0)
    kl_loss_type: str = option("low_var_kl", "The estimator of the KL loss; `full` is exact.", choices=kl_choices)
    kl_loss_type_args: dict[str, Any] = option({}, "Extra keyword arguments of that estimator.")
    target_kl: float | None = option(
        None, "End a step's updates once the KL from the old policy passes 1.5 times this.", above=0
    )
    ratio_threshold: float | None = option(None, "Skip a mini-batch whose mean ratio is above this.", above=1)

    # The whole mini-batch's counts, as keywords of `agg_loss`. Set for each call of a loss.
    global_batch_info: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_exact_kl(self) -> bool:
        return self.use_kl_loss and is_exact(self.kl_loss_type)


@dataclass
class CriticLossConfig(Section):
    """The critic's loss keys."""

    cliprange_value: float = option(0.5, "How far a value may move from its prediction before the step.", above=0)
    vf_coef: float = option(1.0, "Weight of the value loss.", above=0)
    loss_agg_mode: str | None = option(
        None, "How per-token losses become one number; unset, as for the actor.", choices=LOSS_AGG_MODES
    )
    loss_scale_factor: int | None = option(
        None, "The divisor of `seq-mean-token-sum-norm`; unset, as for the actor.", at_least=1
    )
