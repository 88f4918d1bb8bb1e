"""The sections of the roles: actor, reference, critic and reward."""

from dataclasses import dataclass
from typing import Any

from hybridrl.algorithms import ActorLossConfig, CriticLossConfig
from hybridrl.config.sections.checkpoint import RoleCheckpointConfig
from hybridrl.config.sections.megatron import MegatronConfig
from hybridrl.config.sections.model import (
    STRATEGIES,
    FSDPConfig,
    InferenceConfig,
    ModelConfig,
    PlacementConfig,
    TrainedModelConfig,
    TrainedRoleConfig,
    UpdateConfig,
)
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.reward.config import RewardConfig
from hybridrl.reward.manager import REWARD_MANAGERS
from hybridrl.runtime.options import Section, option, section


@dataclass
class RouterReplayConfig(Section):
    mode: str = option(
        "disabled",
        "Update a mixture of experts with the experts chosen by the old-log-prob pass (`R2`) or the rollout (`R3`).",
        choices=("disabled", "R2", "R3"),
    )


@dataclass
class ActorConfig(ActorLossConfig, UpdateConfig):
    fsdp_config: FSDPConfig = section(FSDPConfig)
    router_replay: RouterReplayConfig = section(RouterReplayConfig)
    checkpoint: RoleCheckpointConfig = section(RoleCheckpointConfig)
    skip_zero_advantage: bool = option(True, "Leave out sequences without advantage, if no loss term needs them.")
    skip_old_log_prob: bool = option(
        True, "Take old log-probs from the update itself where its weights are the old ones."
    )


@dataclass
class RefModelConfig(Section):
    path: str | None = option(
        None, "The reference policy, with the actor's tokenizer; unset, the actor's model, without any adapter."
    )


@dataclass
class RefConfig(InferenceConfig, PlacementConfig):
    model: RefModelConfig = section(RefModelConfig)
    sync_interval: int = option(
        0, "Move the reference towards the actor after every so many steps; 0, never.", at_least=0
    )
    mixup_alpha: float = option(1.0, "The share of the way that it then moves; 1 resets it.", above=0, at_most=1)
    megatron: MegatronConfig = section(MegatronConfig)
    fsdp_config: FSDPConfig = section(FSDPConfig)


@dataclass
class ActorRolloutRefConfig(Section):
    model: TrainedModelConfig = section(TrainedModelConfig)
    actor: ActorConfig = section(ActorConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    ref: RefConfig = section(RefConfig)
    nccl_timeout: float = option(600.0, "Seconds that a rank waits for the others in a collective.", above=0)


@dataclass
class CriticConfig(CriticLossConfig, TrainedRoleConfig):
    enable: bool | None = option(None, "Train a critic; unset, if the advantage estimator reads values.")
    checkpoint: RoleCheckpointConfig = section(RoleCheckpointConfig)


@dataclass
class RewardModelConfig(PlacementConfig):
    enable: bool = option(False, "Score responses with a Hugging Face sequence classifier.")
    model: ModelConfig = section(ModelConfig)
    strategy: str = option("fsdp2", "The back end that runs it.", choices=STRATEGIES)
    fsdp: FSDPConfig = section(FSDPConfig)
    megatron: MegatronConfig = section(MegatronConfig)
    weight: float = option(1.0, "The factor on its score.")
    label: str | None = option(None, "For a model with several classes: the one whose probability is the score.")
    max_length: int | None = option(
        None, "Cut tokens beyond this from the start; unset, a text beyond the model's limit fails.", at_least=2
    )
    micro_batch_size_per_gpu: int | None = option(None, "Sequences in one pass; unset, a token budget.", at_least=1)
    forward_max_token_len_per_gpu: int | None = option(None, "That budget; unset, as for the actor.", at_least=1)


@dataclass
class RewardManagerConfig(Section):
    name: str = option("naive", "What turns a batch into rule-based scores.", choices=REWARD_MANAGERS.list_available)
    name_args: dict[str, Any] = option({}, "Extra keyword arguments of the manager.")


@dataclass
class RewardsConfig(RewardConfig):
    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_model: RewardModelConfig = section(RewardModelConfig)
    rule_weight: float | None = option(
        None,
        "The factor on rule-based scores; unset, 1, or 0 beside a reward model if you gave no function or manager.",
    )

    @property
    def effective_rule_weight(self) -> float:
        if self.rule_weight is not None:
            return self.rule_weight
        chosen = self.custom_reward_function.path is not None or self.reward_manager.name != "naive"
        return float(chosen or not self.reward_model.enable)
