"""Dictionaries in the config whose entries are sections."""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

from hybridrl.config.fields import build, flatten, nest, values_of
from hybridrl.config.sections.agent import TaskSetConfig
from hybridrl.config.sections.distillation import DistillationConfig, TeacherConfig
from hybridrl.config.sections.model import ModelConfig
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.errors import ConfigError, did_you_mean
from hybridrl.reward.config import ChatServerConfig
from hybridrl.runtime.options import Section, section

S = TypeVar("S", bound=Section)
_SERVERS = ("vllm", "sglang")
_ROLLOUT = "actor_rollout_ref.rollout"


@dataclass
class AuxiliaryConfig(ChatServerConfig):
    """A server's `url`, or else a `model` that the run serves itself, as its `rollout` section says."""

    model: ModelConfig = section(ModelConfig)
    rollout: RolloutConfig = section(RolloutConfig)


def _entries(schema: type[S], entries: dict[str, Any], key: str) -> dict[str, S]:
    built, defaults = {}, values_of(schema())
    open_ended = tuple(f"{name}." for name, value in defaults.items() if isinstance(value, dict))
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise ConfigError(f"{key}.{name} takes keys such as {next(iter(defaults))}, not {entry!r}.")
        given = dict(flatten(entry)) if entry else {}
        for inner in given:
            if inner not in defaults and not inner.startswith(open_ended):
                raise ConfigError(f"Unknown key {key}.{name}.{inner}.{did_you_mean(inner, defaults)}")
        kept = {k: v for k, v in defaults.items() if not any(inner.startswith(f"{k}.") for inner in given)}
        try:
            built[name] = build(schema, nest(kept | given))
        except ConfigError as error:
            raise ConfigError(f"{key}.{name}.{error}") from None
    return built


def task_sets(rollout: RolloutConfig) -> dict[str, TaskSetConfig]:
    return _entries(TaskSetConfig, rollout.task_sets, f"{_ROLLOUT}.task_sets")


def auxiliary_models(rollout: RolloutConfig) -> dict[str, AuxiliaryConfig]:
    key = f"{_ROLLOUT}.agent.auxiliary_models"
    models = _entries(AuxiliaryConfig, rollout.agent.auxiliary_models, key)
    for name, model in models.items():
        if bool(model.url) == bool(model.model.path) or model.rollout.urls:
            raise ConfigError(f"{key}.{name} takes either a url or a model.path.")
    return models


def teachers(distillation: DistillationConfig) -> dict[str, TeacherConfig]:
    """verl's own file always has an entry, whose keys may all be null."""
    if not distillation.enabled:
        return {}
    key = "distillation.teacher_models"
    entries = _entries(TeacherConfig, distillation.teacher_models, key)
    found = {name: teacher for name, teacher in entries.items() if teacher.model_path or teacher.url or teacher.key}
    if not found:
        raise ConfigError(f"distillation.enabled needs a teacher: set {key}.teacher_model.model_path.")
    for name, teacher in found.items():
        if bool(teacher.url) == bool(teacher.model_path):
            raise ConfigError(f"{key}.{name} takes either a url or a model_path.")
        if teacher.url and not (re.match(r"https?://[^/@\s]+", teacher.url) and teacher.engine in _SERVERS):
            raise ConfigError(f"{key}.{name} needs a url such as http://host:8000, and engine=vllm or sglang.")
    if len({teacher.key for teacher in found.values()}) < len(found):
        raise ConfigError(
            f"{key}: each teacher needs a key of its own, the {distillation.teacher_key} that it teaches."
        )
    return found
