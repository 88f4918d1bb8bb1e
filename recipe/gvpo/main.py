"""GVPO: within a group, the differences of the implicit rewards are fitted to those of the rewards."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybridrl.algorithms import masked_mean, masked_sum
from hybridrl.config import Config, Section, option, section
from hybridrl.trainer import PPOTrainer, run


@dataclass
class VarianceConfig(Section):
    beta: float = option(0.1, "The factor from a response's log-ratio to its implicit reward.", above=0)


@dataclass
class GVPOConfig(Config):
    gvpo: VarianceConfig = section(VarianceConfig)


@dataclass
class GroupVariance:
    """Half the variance, within each group, of beta log(pi(y) / pi_old(y)) - R(y)."""

    beta: float
    outputs = ("log_probs",)
    columns = ("response_mask", "advantages", "old_log_probs", "uid", "rollout_is_weights")
    whole_groups = True

    def __call__(
        self, outputs: dict[str, Tensor], batch: Mapping[str, Any], info: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        mask, uid = batch["response_mask"], batch["uid"]
        implicit = self.beta * masked_sum(outputs["log_probs"] - batch["old_log_probs"], mask, -1)
        gaps = implicit - masked_mean(batch["advantages"], mask, -1)
        together = torch.as_tensor(uid[:, None] == uid).to(gaps)
        squares = (gaps - together @ gaps / together.sum(-1)).square()
        if "rollout_is_weights" in batch:
            squares = squares * masked_mean(batch["rollout_is_weights"], mask, -1)
        loss = squares.sum() / 2 / info["global_batch_size"]
        return loss, {"gvpo/loss": loss}


class GVPOTrainer(PPOTrainer):
    def __init__(self, config: GVPOConfig) -> None:
        super().__init__(config)
        self.actor_loss = GroupVariance(config.gvpo.beta)


if __name__ == "__main__":
    run(GVPOTrainer, schema=GVPOConfig, files=[Path(__file__).with_name("config.yaml")])
