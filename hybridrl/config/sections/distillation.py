"""The teachers of on-policy distillation."""

from dataclasses import dataclass
from typing import Any

from hybridrl.algorithms.losses.distillation import EXACT, DistillationLossConfig
from hybridrl.runtime.options import Section, option, section


@dataclass
class TeacherConfig(Section):
    """An entry of `distillation.teacher_models`."""

    key: str | None = option(None, "The value of `teacher_key` in the rows that it teaches; unset, all other rows.")
    model_path: str | None = option(None, "A Hugging Face model with the actor's tokenizer.")
    url: str | None = option(None, "Or a server that runs one, such as `http://host:8000`.")
    api_key_env: str = option("HYBRIDRL_TEACHER_API_KEY", "The environment variable that holds that server's key.")
    engine: str | None = option("vllm", "What that server is: `vllm` or `sglang`.")


@dataclass
class DistillationConfig(Section):
    enabled: bool = option(False, "Pull the policy towards teachers, on its own samples.")
    distillation_loss: DistillationLossConfig = section(DistillationLossConfig)
    teacher_models: dict[str, Any] = option({}, "Teachers by name, each with the keys in docs/distillation.md.")
    teacher_key: str = option("data_source", "What chooses a row's teacher: this column, or else key of `extra_info`.")
    nnodes: int = option(0, "Nodes of the teachers' own pool; with 0 they share the actor's workers.", at_least=0)
    n_gpus_per_node: int = option(8, "That pool's workers on each node.", at_least=1)

    @property
    def enable_resource_pool(self) -> bool:
        return self.enabled and self.nnodes > 0

    @property
    def alone(self) -> bool:
        """Whether no reward is learned from."""
        return self.enabled and not self.distillation_loss.use_task_rewards

    @property
    def is_exact(self) -> bool:
        return self.enabled and self.distillation_loss.loss_mode == EXACT
