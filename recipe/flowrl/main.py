"""FlowRL: sample responses in proportion to exp(beta x reward), with a learned partition function Z(prompt)."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hybridrl.algorithms import masked_mean, masked_sum
from hybridrl.config import Config, Section, option, section
from hybridrl.trainer import Placement, PPOTrainer, run


@dataclass
class FlowConfig(Section):
    beta: float = option(15.0, "The factor on the reward, which is normalised within its group.", above=0)
    log_z_lr: float | None = option(None, "The learning rate of log Z; unset, the actor's.", above=0)


@dataclass
class FlowRLConfig(Config):
    flowrl: FlowConfig = section(FlowConfig)


def log_z_head(size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, size), nn.GELU(), nn.Linear(size, 1))


@dataclass
class TrajectoryBalance:
    """w (log Z(x) + (log pi(y) - log pi_ref(y)) / |y| - beta r)^2, where w is the clipped ratio to the old policy."""

    beta: float
    clip: float
    outputs = ("log_probs", "prompt_hidden_states")
    columns = ("response_mask", "advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights")

    def __call__(
        self, outputs: dict[str, Any], batch: Mapping[str, Tensor], info: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        mask, log_probs, rows = batch["response_mask"], outputs["log_probs"], info["global_batch_size"]
        log_z = outputs["modules"]["log_z"](outputs["prompt_hidden_states"])[:, 0]
        residual = log_z + masked_mean(log_probs - batch["ref_log_prob"] - self.beta * batch["advantages"], mask, -1)
        ratio = masked_sum(log_probs.detach() - batch["old_log_probs"], mask, -1).exp()
        weights = ratio.clamp(1 - self.clip, 1 + self.clip)
        if "rollout_is_weights" in batch:
            weights = weights * masked_mean(batch["rollout_is_weights"], mask, -1)
        loss = (weights * residual.square()).sum() / rows
        return loss, {"flowrl/loss": loss, "flowrl/log_z": log_z.sum() / rows}


class FlowRLTrainer(PPOTrainer):
    config: FlowRLConfig

    def __init__(self, config: FlowRLConfig) -> None:
        super().__init__(config)
        self.actor_loss = TrajectoryBalance(config.flowrl.beta, config.actor_rollout_ref.actor.clip_ratio)

    def init_workers(self, placement: Placement) -> None:
        super().init_workers(placement)
        self.actor_rollout.add_module("log_z", log_z_head, self.config.flowrl.log_z_lr)


if __name__ == "__main__":
    run(FlowRLTrainer, schema=FlowRLConfig, files=[Path(__file__).with_name("config.yaml")])
