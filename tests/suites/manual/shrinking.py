"""From a launch as the manual gives it to one of a few seconds, or to its dry run."""

import functools
import os

from hybridrl.config.fields import values_of

ROLLOUT, ACTOR = "actor_rollout_ref.rollout", "actor_rollout_ref.actor"
AT_MOST = {
    "data.train_batch_size": 4,
    "data.gen_batch_size": 8,
    "data.max_response_length": 8,
    f"{ACTOR}.ppo_mini_batch_size": 4,
    f"{ROLLOUT}.n": 4,
    "reward.num_workers": 1,
    "warmup.steps": 2,
    "warmup.data.train_batch_size": 4,
}


def needs_more_than_a_laptop(values):
    return (
        values["trainer.device"] in ("cuda", "npu")
        or values["trainer.nnodes"] > 1
        or (values["trainer.n_gpus_per_node"] or 1) > 2
        or values["trainer.ray_address"]
        or values[f"{ACTOR}.strategy"] == "megatron"
        or values.get(f"{ROLLOUT}.name", "native") != "native"
        or values.get("reward.judge.url")
    )


def smaller(values):
    if values["trainer.dry_run"] or needs_more_than_a_laptop(values):
        return {"trainer.dry_run": True}
    changes = {key: most for key, most in AT_MOST.items() if (values.get(key) or 0) > most}
    changes |= {"data.val_max_samples": 4, "data.max_prompt_length": 1024}  # The tiny tokenizer has a token a byte.
    changes["trainer.total_training_steps"] = min(values["trainer.total_training_steps"] or 2, 2)
    apart = any(key.endswith("enable_resource_pool") and value for key, value in values.items())
    if not apart and ((values["trainer.n_gpus_per_node"] or 1) == 1 or os.environ.get("MANUAL_WITHOUT_RAY")):
        changes |= {"trainer.launcher": "inline", "trainer.n_gpus_per_node": 1}
    drops_groups = values.get("algorithm.filter_groups.enable") or values.get("buffer.operators")
    if drops_groups or values.get("algorithm.sampling_strategy") == "accuracy":
        changes["custom_reward_function.path"] = "reward.py"  # A random model solves nothing, so no group would stay.
    return {key: value for key, value in changes.items() if key in values or key.startswith("custom_")}


def shrunk(load_config):
    @functools.wraps(load_config)
    def load(overrides=(), **options):
        changes = smaller(values_of(load_config(overrides, **options)))
        print("LAUNCH", "dry run" if changes.get("trainer.dry_run") else changes.get("trainer.launcher", "ray"))
        if isinstance(overrides, dict):
            return load_config(overrides | changes, **options)
        return load_config([*overrides, *(f"{key}={value}" for key, value in changes.items())], **options)

    return load
