"""The fate of each verl key that the schema does not have under the same name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hybridrl.errors import ConfigError


@dataclass(frozen=True)
class Renamed:
    to: str  # May refer to the pattern's groups.


@dataclass(frozen=True)
class Ignored:
    """Only for a key that cannot change the result."""

    reason: str


@dataclass(frozen=True)
class Refused:
    reason: str
    harmless: Callable[[Any], bool] = lambda value: value is None  # Values that ask for what happens anyway.


Fate = Renamed | Ignored | Refused

_ARR = "actor_rollout_ref"

# Patterns match whole keys, and the first that matches decides.
FATES: dict[str, Fate] = {
    r"custom_reward_function\.(.+)": Renamed(r"reward.custom_reward_function.\1"),
    r"(?:reward|reward_model)\.reward_kwargs\.overlong_buffer_cfg\.log": Ignored("the penalty is always logged"),
    r"(?:reward|reward_model)\.reward_kwargs\.overlong_buffer_cfg\.(.+)": Renamed(r"algorithm.overlong_buffer.\1"),
    r"reward_model\.num_workers": Renamed("reward.num_workers"),
    r"reward_model\.reward_manager": Renamed("reward.reward_manager.name"),
    r"(?:reward\.)?reward_model\.model\.fsdp_config\.(.+)": Renamed(r"reward.reward_model.fsdp.\1"),
    r"reward\.reward_model\.model_path": Renamed("reward.reward_model.model.path"),
    r"reward_model\.(use_reward_loop|rollout\.(name|gpu_memory_utilization|tensor_model_parallel_size))": Ignored(
        "the reward model runs on a training engine"
    ),
    r"reward_model\.(.+)": Renamed(r"reward.reward_model.\1"),
    r"critic\.model\.fsdp_config\.(.+)": Renamed(r"critic.fsdp.\1"),
    rf"({_ARR}\.actor|critic)\.grad_clip": Renamed(r"\1.optim.clip_grad"),
    r"(.+\.optim)\.(?:warmup_style|lr_decay_style)": Renamed(r"\1.lr_scheduler_type"),
    r"data\.trust_remote_code": Renamed(f"{_ARR}.model.trust_remote_code"),
    rf"{_ARR}\.actor\.use_prefix_grouper": Renamed(f"{_ARR}.model.share_prefixes"),
    r"ray_kwargs\.ray_init\.address": Renamed("trainer.ray_address"),
    r"ray_kwargs\.ray_init\.runtime_env\.(env_vars(?:\..+)?)": Renamed(r"trainer.\1"),
    r"model_engine": Renamed(f"{_ARR}.actor.strategy"),
    r"(.+\.model)\.lora\.(rank|alpha)": Renamed(r"\1.lora_\2"),
    r".+\.megatron\.(use_mbridge|vanilla_mbridge)": Ignored("weights are always converted as they stream"),
    r".+\.megatron\.(use_dist_checkpointing|dist_checkpointing_path)": Refused(
        "Megatron starts from the Hugging Face model", lambda value: not value
    ),
    r".+\.model\.mtp\.enable\w*": Refused("multi-token prediction is not supported", lambda value: not value),
    r".+\.rollout\.prometheus\..+|.+\.fused_kernel_options\..+|trainer\.use_legacy_worker_impl": Ignored(
        "it concerns verl's own machinery"
    ),
    r"trainer\.wandb_proxy": Renamed("trainer.logger_kwargs.wandb.settings.https_proxy"),
    r"trainer\.balance_batch": Ignored("rows are always balanced over the ranks"),
    r"data\.(return_raw_chat|dataloader_num_workers|filter_overlong_prompts_workers)": Ignored(
        "prompts are tokenised once, at start-up, and their messages are kept"
    ),
    rf"{_ARR}\.rollout\.(enable_chunked_prefill|enable_prefix_caching|disable_log_stats)": Ignored(
        "it only tunes the engine's speed; give the engine's own option in rollout.engine_kwargs"
    ),
    rf"{_ARR}\.rollout\.(load_format|layered_summon)": Ignored("the rollout's weights always stream from the actor"),
    rf"{_ARR}\.rollout\.max_model_len": Ignored("it is the sum of the two data.max_*_length keys"),
    rf"{_ARR}\.rollout\.(?:checkpoint_engine\.)?update_weights_bucket_megabytes": Renamed(
        f"{_ARR}.rollout.sync.bucket_mb"
    ),
    rf"{_ARR}\.rollout\.enable_rollout_routing_replay": Ignored("actor.router_replay.mode=R3 turns it on"),
    rf"{_ARR}\.actor\.(?:megatron|fsdp_config)\.router_replay\.mode": Renamed(f"{_ARR}.actor.router_replay.mode"),
    rf"({_ARR}\.(?:actor|ref))\.(ulysses_sequence_parallel_size)": Renamed(r"\1.fsdp_config.\2"),
    r"(critic|reward\.reward_model)\.(ulysses_sequence_parallel_size)": Renamed(r"\1.fsdp.\2"),
    rf"{_ARR}\.rollout\.agent\.num_workers": Ignored("each replica plays its own episodes, up to agent.max_concurrent"),
    rf"{_ARR}\.rollout\.agent\.agent_loop_config_path": Refused(
        "register your loops in the file that agent.path names"
    ),
    rf"{_ARR}\.rollout\.multi_turn\.tokenization_sanity_check_mode": Ignored("no reply is ever tokenised again"),
    rf"{_ARR}\.rollout\.calculate_log_probs": Ignored("the rollout always returns log-probs"),
    rf"{_ARR}\.actor\.calculate_(entropy|sum_pi_squared)": Ignored("it is computed whenever something reads it"),
    rf"{_ARR}\.ref\.strategy": Ignored("the reference policy uses the actor's back end"),
    r".+\.(use_torch_compile|use_shm|use_orig_params|forward_prefetch)": Ignored("it only tunes verl's speed"),
    rf"{_ARR}\.rollout\.do_sample": Refused("training needs sampled responses", lambda value: value is True),
    r".+\.ulysses_sequence_parallel_size": Refused("that role has no such setting", lambda value: value == 1),
    rf"{_ARR}\.rollout\.mode": Ignored("the rollout is always an asynchronous server"),
    rf"{_ARR}\.rollout\.dtype|.+\.model_dtype": Refused(f"{_ARR}.model.compute_dtype sets every precision"),
    r"trainer\.max_critic_ckpt_to_keep": Ignored("checkpoints are kept whole, by trainer.max_actor_ckpt_to_keep"),
    r"trainer\.del_local_ckpt_after_load": Ignored("only trainer.max_actor_ckpt_to_keep removes checkpoints"),
    r".+\.checkpoint\.load_contents": Refused(
        "a resume loads everything. To take the weights alone, give them as the model's path",
        lambda value: all(part in str(value) for part in ("model", "optimizer", "extra")),
    ),
    r".+\.(ppo|log_prob)_micro_batch_size": Refused("give the size for one worker, in the key that ends in _per_gpu"),
}

# Other spellings of a value.
VALUES = {f"{_ARR}.rollout.name": {"hf": "native"}, "reward.reward_manager.name": {"dapo": "naive"}} | {
    key: {"fsdp": "fsdp2", "dp": "fsdp2"}
    for key in (f"{_ARR}.actor.strategy", "critic.strategy", "reward.reward_model.strategy")
}


def translate(
    name: str, value: Any, known: Callable[[str], bool], notices: list[str], own: dict[str, Fate]
) -> tuple[str, Any] | None:
    """The key and value under our spelling, or None if the key is to be left out."""
    if known(name):
        return name, VALUES.get(name, {}).get(str(value).lower(), value)
    for pattern, fate in (*own.items(), *FATES.items()):
        if not (match := re.fullmatch(pattern, name)):
            continue
        if isinstance(fate, Renamed):
            return translate(match.expand(fate.to), value, known, notices, own)
        if isinstance(fate, Ignored):
            notices.append(f"{name} is ignored: {fate.reason}.")
        elif not fate.harmless(value):
            raise ConfigError(f"{name}={value} is refused: {fate.reason}.")
        return None
    return name, value
