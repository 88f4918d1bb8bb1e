"""The configs of `main_sft`, `main_dpo` and `main_rm`: those keys of an RL run that they read, and their own."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hybridrl.algorithms import AlgoConfig
from hybridrl.algorithms.losses.supervised import DPOLossConfig, RewardModelLossConfig, SFTLossConfig
from hybridrl.config.fields import keys_of
from hybridrl.config.schema import Config
from hybridrl.config.sections.asynchronous import AsynchronyConfig
from hybridrl.config.sections.examples import DPODataConfig, ExamplesConfig, SFTDataConfig
from hybridrl.config.sections.narrowing import narrowed
from hybridrl.config.sections.roles import ActorConfig, ActorRolloutRefConfig
from hybridrl.config.sections.trainer import TrainerConfig
from hybridrl.config.verl.rules import Ignored, KeyRule, Refused, Renamed
from hybridrl.errors import ConfigError
from hybridrl.runtime.options import section

_MODEL, _ACTOR, _REF = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref"))
_BACK_END = ("strategy", "megatron", "fsdp_config", "optim", "checkpoint", "freeze_vision_tower")
_RESPONSES = ("log_val_generations", "rollout_data_dir", "validation_data_dir", "report_groups")
_MICRO_BATCHES = ("ppo_micro_batch_size_per_gpu", "use_dynamic_bsz", "ppo_max_token_len_per_gpu")


@dataclass
@narrowed(keep=(*_BACK_END, *_MICRO_BATCHES))
class SupervisedActorConfig(ActorConfig):
    pass


@dataclass
@narrowed(keep=("model", "nccl_timeout", "ref"))
class DPORolesConfig(ActorRolloutRefConfig):
    actor: SupervisedActorConfig = section(SupervisedActorConfig)


@dataclass
@narrowed(drop=("ref",))
class SFTRolesConfig(DPORolesConfig):
    pass


@dataclass
@narrowed(drop=("critic_warmup", "peak_tflops", "device_memory_gb", *_RESPONSES, *vars(AsynchronyConfig())))
class SupervisedTrainerConfig(TrainerConfig):
    pass


_FSDP_KEYS = (
    r"\w+_offload|offload_policy|reshard_after_forward|fsdp_size|ulysses_\w+|wrap_policy\..+|forward_prefetch"
    r"|model_dtype|use_orig_params|full_determinism|use_torch_compile|entropy_\w+|use_no_sync_\w+|turbo_config\..+"
)

# The spellings of verl's `sft_trainer` and of its older `fsdp_sft_trainer`, which are also the short ones.
_SPELLINGS: dict[str, KeyRule] = {
    r"model\.partial_pretrain": Renamed(f"{_MODEL}.path"),
    r"engine|(?:engine|model)\.strategy": Renamed(f"{_ACTOR}.strategy"),
    r"optim": Ignored("the optimizer follows the engine"),
    r"model": Refused("give the model in model.path", lambda value: value == "hf_model"),
    r"model\.fsdp_config\.cpu_offload": Renamed(f"{_ACTOR}.fsdp_config.optimizer_offload"),
    r"model\.fsdp_config\.offload_params": Renamed(f"{_ACTOR}.fsdp_config.param_offload"),
    r"model\.(fsdp_config\..+)": Renamed(rf"{_ACTOR}.\1"),
    r"(?:engine\.)?use_remove_padding": Renamed(f"{_MODEL}.use_remove_padding"),
    r"(model\..+)": Renamed(r"actor_rollout_ref.\1"),
    r"engine\.router_replay\..+": Refused("only RL has a routing to replay", ("disabled",)),
    r"engine\.grad_offload": Renamed(f"{_ACTOR}.megatron.grad_offload"),
    rf"engine\.({_FSDP_KEYS})": Renamed(rf"{_ACTOR}.fsdp_config.\1"),
    r"engine\.(.+)": Renamed(rf"{_ACTOR}.megatron.\1"),
    r"(ulysses_sequence_parallel_size)": Renamed(rf"{_ACTOR}.fsdp_config.\1"),
    r"optim\.warmup_steps_ratio": Renamed(f"{_ACTOR}.optim.lr_warmup_steps_ratio"),
    r"optim\.lr_scheduler": Renamed(f"{_ACTOR}.optim.lr_scheduler_type"),
    r"((?:optim|checkpoint)\..+)": Renamed(rf"{_ACTOR}.\1"),
    r"data\.(micro_batch_size_per_gpu|max_token_len_per_gpu)": Renamed(rf"{_ACTOR}.ppo_\1"),
    r"data\.use_dynamic_bsz": Renamed(f"{_ACTOR}.use_dynamic_bsz"),
    r"data\.micro_batch_size": Refused("give the size for one worker, in data.micro_batch_size_per_gpu"),
    r"data\.chat_template": Renamed(f"{_MODEL}.custom_chat_template"),
    r"data\.multiturn\.enable": Ignored("a row's columns tell if it is a chat"),
    r"data\.multiturn\.(\w+_key)": Renamed(r"data.\1"),
    r"data\.enable_thinking_default": Refused(
        "set data.apply_chat_template_kwargs.enable_thinking, which a row's column overrides",
        lambda value: str(value).lower() == "none",
    ),
    r"data\.(pad_mode|balance_dp_token|num_workers|use_shm)": Ignored("it only tunes verl's speed"),
    r"data\.ignore_input_ids_mismatch": Ignored("a chat is always tokenised whole"),
    r"data\.custom_cls\.(path|name)": Refused("supervised examples are read from files and tables only"),
    r"trainer\.max_ckpt_to_keep": Renamed("trainer.max_actor_ckpt_to_keep"),
    r"trainer\.resume_path": Renamed("trainer.resume_from_path"),
    r"trainer\.(checkpoint\..+)": Renamed(rf"{_ACTOR}.\1"),
    r"trainer\.profile_interval|profiler\..+": Ignored("trainer.profile_steps traces steps"),
}
_VERL_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft_trainer_engine": {
        f"{_ACTOR}.optim.lr": 1e-3,
        f"{_ACTOR}.use_dynamic_bsz": True,
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": 4,
        f"{_ACTOR}.ppo_max_token_len_per_gpu": 8192,
    },
    "sft_trainer": {
        f"{_ACTOR}.optim.betas": [0.9, 0.95],
        f"{_ACTOR}.optim.lr_warmup_steps_ratio": 0.1,
        f"{_ACTOR}.optim.lr_scheduler_type": "cosine",
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": 4,
        "data.prompt_dict_keys": ["question"],
        "data.response_dict_keys": ["answer"],
        "data.text_pairs": "chat",
    },
}
_RL_SECTIONS = (
    r"(critic|reward|reward_model|custom_reward_function|algorithm|buffer|warmup|distillation"
    r"|actor_rollout_ref\.rollout)"
)
_RL_ONLY = Refused("it belongs to reinforcement learning (main_ppo)")


@dataclass
@narrowed(keep=("notices", "loaded", "following"))
class SupervisedConfig(Config):
    quick_start = None
    # Only keys that the schema lacks have a fate, so the last pattern meets just those that were left out.
    key_rules: ClassVar[dict[str, KeyRule]] = _SPELLINGS | {
        r"data\.max_(prompt|response)_length": Refused("data.max_length limits a prompt and its reply together"),
        rf"{_RL_SECTIONS}\..+": _RL_ONLY,
        "|".join(map(re.escape, keys_of(Config))): _RL_ONLY,
    }
    defaults: ClassVar[dict[str, Any]] = {
        f"{_ACTOR}.optim.lr": 1e-5,
        # verl's `engine` section spells these alike for both back ends.
        **{
            f"{_ACTOR}.megatron.{key}": f"${{{_ACTOR}.fsdp_config.{key}}}"
            for key in ("param_offload", "optimizer_offload")
        },
        "trainer.total_epochs": 4,
        "trainer.best_mode": "min",
    }
    verl_configs: ClassVar[dict[str, dict[str, Any]]] = {}

    data: ExamplesConfig = section(ExamplesConfig)
    actor_rollout_ref: DPORolesConfig = section(DPORolesConfig)
    trainer: SupervisedTrainerConfig = section(SupervisedTrainerConfig)
    # An estimator that asks for neither a critic nor groups, so that the shared code finds no further role.
    algorithm: Any = field(default_factory=lambda: AlgoConfig(adv_estimator="reinforce_plus_plus"))

    def check(self) -> None:
        self.actor_rollout_ref.actor.ppo_mini_batch_size = self.data.train_batch_size
        super().check()
        measure, mode = (self.trainer.best_metric or "").rpartition("/")[2], self.trainer.best_mode
        better = {"loss": "min", "nll": "min", "accuracy": "max", "chosen_likelier": "max"}.get(measure, mode)
        if mode != better:
            raise ConfigError(f"trainer.best_metric={self.trainer.best_metric} needs trainer.best_mode={better}.")


@dataclass
class SFTConfig(SupervisedConfig):
    key_rules: ClassVar[dict[str, KeyRule]] = {
        rf"({_REF}|ref|dpo)\..+|data\.(chosen|rejected)_key": Refused("SFT has no reference policy and no pairs"),
        rf"{_ACTOR}\.(loss_agg_mode)": Renamed(r"sft.\1"),
        **SupervisedConfig.key_rules,
    }
    defaults: ClassVar[dict[str, Any]] = SupervisedConfig.defaults | {"trainer.experiment_name": "sft"}
    verl_configs: ClassVar[dict[str, dict[str, Any]]] = _VERL_DEFAULTS

    data: SFTDataConfig = section(SFTDataConfig)
    actor_rollout_ref: SFTRolesConfig = section(SFTRolesConfig)
    sft: SFTLossConfig = section(SFTLossConfig)


@dataclass
class VerlSFTConfig(SFTConfig):
    defaults: ClassVar[dict[str, Any]] = SFTConfig.defaults | _VERL_DEFAULTS["sft_trainer_engine"]


@dataclass
class OlderVerlSFTConfig(SFTConfig):
    defaults: ClassVar[dict[str, Any]] = SFTConfig.defaults | _VERL_DEFAULTS["sft_trainer"]


@dataclass
class DPOConfig(SupervisedConfig):
    key_rules: ClassVar[dict[str, KeyRule]] = {
        r"(ref\..+)": Renamed(r"actor_rollout_ref.\1")
    } | SupervisedConfig.key_rules
    defaults: ClassVar[dict[str, Any]] = (
        {key: value for key, value in Config.defaults.items() if key.startswith(_REF)}
        | SupervisedConfig.defaults
        | {f"{_ACTOR}.optim.lr": 1e-6, "trainer.experiment_name": "dpo"}
    )

    data: DPODataConfig = section(DPODataConfig)
    dpo: DPOLossConfig = section(DPOLossConfig)

    def check(self) -> None:
        super().check()
        self.dpo.check()


@dataclass
class RMConfig(SupervisedConfig):
    key_rules: ClassVar[dict[str, KeyRule]] = {
        rf"({_REF}|ref|dpo)\..+": Refused("a reward model has no reference policy")
    } | SupervisedConfig.key_rules
    # In RL it reads each response in its chat template.
    defaults: ClassVar[dict[str, Any]] = SupervisedConfig.defaults | {
        "data.text_pairs": "chat",
        "trainer.total_epochs": 1,
        "trainer.experiment_name": "rm",
    }

    data: DPODataConfig = section(DPODataConfig)
    actor_rollout_ref: SFTRolesConfig = section(SFTRolesConfig)
    rm: RewardModelLossConfig = section(RewardModelLossConfig)
