"""The frozen policy that the actor is kept close to."""

from dataclasses import replace
from typing import Any

from hybridrl.config import Config
from hybridrl.config.plan import inference_limit
from hybridrl.config.sections.entries import teachers
from hybridrl.config.sections.model import ModelConfig
from hybridrl.engine.base import CANDIDATES, TOKEN_COLUMNS
from hybridrl.protocol import DataProto
from hybridrl.single_controller import Dispatch, register
from hybridrl.workers.base import ModelWorker, layout_of, vision_options

TEACHER_COLUMNS = ("teacher_log_probs", CANDIDATES, "teacher_topk_log_probs")


def reference_model(config: Config) -> ModelConfig:
    model, path = config.actor_rollout_ref.model, config.actor_rollout_ref.ref.model.path
    model = replace(model, lora_rank=0, lora_adapter_path=None, load_in_4bit=False)
    return replace(model, path=path, override_config={}) if path else model


def teacher_models(config: Config) -> dict[str, ModelConfig]:
    """Those that the run loads, by name."""
    frozen = replace(reference_model(config), override_config={}, tokenizer_path=None)
    return {
        name: replace(frozen, path=t.model_path) for name, t in teachers(config.distillation).items() if t.model_path
    }


def reference_is_actor(config: Config) -> bool:
    """Then it needs no model of its own: it is the actor's average, or under LoRA the actor with its adapter off."""
    roles = config.actor_rollout_ref
    return bool(roles.ref.sync_interval) or (roles.model.uses_lora and not roles.ref.model.path)


class RefPolicyWorker(ModelWorker):
    """The frozen reference policy. Its softmax is over the first `vocab_size` tokens."""

    def __init__(self, config: Config, vocab_size: int, model: ModelConfig | None = None) -> None:
        roles = config.actor_rollout_ref
        limit = inference_limit(config, roles.ref, config.trainer.device)
        options: dict[str, Any] = {"vocab_size": vocab_size, "temperature": roles.rollout.temperature}
        options |= vision_options(config)
        layout = layout_of(roles.ref, roles.actor.strategy)
        super().__init__(config, model or reference_model(config), layout, None, limit, **options)


class TeacherWorker(RefPolicyWorker):
    def __init__(self, config: Config, vocab_size: int, model: ModelConfig) -> None:
        super().__init__(config, vocab_size, model)
        self.engine.set_temperature(1.0)

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False, reads=TOKEN_COLUMNS, stores=TEACHER_COLUMNS)
    def teach(self, batch: DataProto, topk: int = 0) -> DataProto:
        """`teacher_log_probs`, and with `topk` also `candidate_ids` and `teacher_topk_log_probs`."""
        batch.meta_info["topk"] = topk
        outputs = ("log_probs", "topk_ids", "topk_log_probs")[: 3 if topk else 1]
        return self.infer(batch, **dict(zip(TEACHER_COLUMNS, outputs, strict=False)))
