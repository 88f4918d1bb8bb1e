"""The frozen policy that the actor is kept close to."""

from dataclasses import replace
from typing import Any

from hybridrl.config import Config
from hybridrl.config.plan import inference_limit
from hybridrl.config.sections.model import ModelConfig
from hybridrl.workers.base import ModelWorker, layout_of, vision_options


def reference_model(config: Config) -> ModelConfig:
    model, path = config.actor_rollout_ref.model, config.actor_rollout_ref.ref.model.path
    model = replace(model, lora_rank=0, lora_adapter_path=None, load_in_4bit=False)
    return replace(model, path=path, override_config={}) if path else model


def reference_is_actor(config: Config) -> bool:
    """Under LoRA the reference is the actor with its adapter off, and needs no weights of its own."""
    return config.actor_rollout_ref.model.uses_lora and not config.actor_rollout_ref.ref.model.path


class RefPolicyWorker(ModelWorker):
    """The frozen reference policy. Its softmax is over the first `vocab_size` tokens."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        roles = config.actor_rollout_ref
        limit = inference_limit(config, roles.ref, config.trainer.device)
        options: dict[str, Any] = {"vocab_size": vocab_size, "temperature": roles.rollout.temperature}
        options |= vision_options(config)
        layout = layout_of(roles.ref, roles.actor.strategy)
        super().__init__(config, reference_model(config), layout, None, limit, **options)
