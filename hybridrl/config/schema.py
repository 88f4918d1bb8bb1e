"""`Config`: a run's sections, with the defaults that depend on where a section stands."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hybridrl.config.checks import check
from hybridrl.config.sections.megatron import MegatronConfig
from hybridrl.config.sections.run import RunSections
from hybridrl.config.verl.rules import KeyRule

_ACTOR, _MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"

# Defaults that differ by where a shared section stands.
PLACED_DEFAULTS: dict[str, Any] = {
    "critic.optim.lr": 1e-5,
    **{f"critic.model.{key}": f"${{{_MODEL}.{key}}}" for key in ("path", "trust_remote_code", "compute_dtype")},
    **{
        f"critic.{key}": f"${{{_ACTOR}.{key}}}"
        for key in (
            "ppo_mini_batch_size",
            "ppo_epochs",
            "shuffle",
            "use_dynamic_bsz",
            "ppo_micro_batch_size_per_gpu",
            "ppo_max_token_len_per_gpu",
            "checkpoint.save_contents",
            "checkpoint.async_save",
        )
    },
    "critic.strategy": f"${{{_ACTOR}.strategy}}",
    **{
        f"actor_rollout_ref.ref.megatron.{key}": f"${{{_ACTOR}.megatron.{key}}}"
        for key in vars(MegatronConfig())
        if key.endswith(("parallel_size", "parallel")) or key in ("param_offload", "override_transformer_config")
    },
    # As numbers, because losses written for verl read them without looking for None.
    **{f"{_ACTOR}.clip_ratio_{side}": f"${{{_ACTOR}.clip_ratio}}" for side in ("low", "high")},
    "reward.reward_model.model.compute_dtype": f"${{{_MODEL}.compute_dtype}}",
    "warmup.data.apply_chat_template_kwargs": "${data.apply_chat_template_kwargs}",
}
_ONE_STEP_OFF: dict[str, Any] = {
    "trainer.max_staleness": 1,
    "algorithm.rollout_correction.bypass_mode": True,
    "rollout.n_gpus_per_node": 8,
}


@dataclass
class Config(RunSections):
    """A recipe or another trainer subclasses this to add sections of its own."""

    # Rules for keys that the schema lacks, tried before those in `verl/keys.py`.
    key_rules: ClassVar[dict[str, KeyRule]] = {}
    # Values that lie under every preset and override.
    defaults: ClassVar[dict[str, Any]] = PLACED_DEFAULTS
    # The preset that applies without `data.train_files` or a loop's own tasks; with None, that key is required.
    quick_start: ClassVar[Path | None] = Path(__file__).with_name("quick_start.yaml")
    # What `--config-name` sets when it names one of verl's own files.
    verl_configs: ClassVar[dict[str, dict[str, Any]]] = {
        "ppo_trainer": {},
        "ppo_megatron_trainer": {f"{_ACTOR}.strategy": "megatron"},
        "one_step_off_ppo_trainer": _ONE_STEP_OFF,
        "one_step_off_ppo_megatron_trainer": _ONE_STEP_OFF | {f"{_ACTOR}.strategy": "megatron"},
    }

    # The values as they were loaded, and the keys that took another's: by these, later assignments take effect.
    loaded: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    following: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def check(self) -> None:
        """Raise `ConfigError` for settings that cannot work together. These are the checks of an RL run."""
        check(self)
