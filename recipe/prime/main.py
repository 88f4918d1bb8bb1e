"""PRIME: a language model trained online on outcomes gives a reward for every token, through its log-ratio."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hybridrl import DataProto
from hybridrl.algorithms import SAMPLING_STRATEGIES, Groups, masked_mean, masked_whiten
from hybridrl.config import Config, ConfigError, TrainedRoleConfig, option, section
from hybridrl.trainer import Placement, PPOTrainer, run
from hybridrl.workers import TrainedWorker


@dataclass
class PrmConfig(TrainedRoleConfig):
    beta: float = option(0.05, "The factor from a response's log-ratio to the logit of its being right.", above=0)
    weight: float = option(1.0, "The weight of process rewards beside the outcome's.", at_least=0)


@dataclass
class PrimeConfig(Config):
    prm: PrmConfig = section(PrmConfig)


@SAMPLING_STRATEGIES.register("accuracy")
def middling_first(
    index: np.ndarray, scores: Tensor, num_groups: int, generator: torch.Generator, low: float = 0.2, high: float = 0.8
) -> tuple[Tensor, bool]:
    """Of the oversampled groups, keep those whose accuracy is within the bounds, then the nearest to them."""
    groups = Groups(index)
    accuracy = groups.sum(scores) / groups.sizes
    distance = torch.zeros(groups.count).scatter(0, groups.ids, (accuracy - accuracy.clamp(low, high)).abs().float())
    return torch.isin(groups.ids, distance.argsort(stable=True)[:num_groups]).nonzero()[:, 0], False


@dataclass
class OutcomeLoss:
    """Cross-entropy between a response's outcome and sigmoid(beta x its log-ratio to the reference)."""

    beta: float
    outputs = ("log_probs",)
    columns = ("response_mask", "ref_log_prob", "token_level_scores")

    def __call__(
        self, outputs: dict[str, Tensor], batch: Mapping[str, Tensor], info: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        logits = self.beta * ((outputs["log_probs"] - batch["ref_log_prob"]) * batch["response_mask"]).sum(-1)
        loss = F.binary_cross_entropy_with_logits(logits, batch["token_level_scores"].sum(-1), reduction="sum")
        loss = loss / info["global_batch_size"]
        return loss, {"prm/loss": loss}


def process_returns(log_ratio: Tensor, mask: Tensor, index: np.ndarray) -> Tensor:
    """Process rewards to come, each less the mean reward per token of the group's other responses."""

    def to_come(rewards: Tensor) -> Tensor:
        return (rewards * mask).flip(-1).cumsum(-1).flip(-1)

    rewards = log_ratio / (to_come(log_ratio).abs().max() + 1e-6)  # On the outcome's scale, whatever the PRM's is.
    groups, own = Groups(index), masked_mean(rewards, mask, -1)
    others = torch.where(groups.sizes > 1, (groups.sum(own) - own) / (groups.sizes - 1).clamp(min=1), own)
    return to_come(rewards - others[:, None]) * mask


class PrimeTrainer(PPOTrainer):
    config: PrimeConfig

    def __init__(self, config: PrimeConfig) -> None:
        super().__init__(config)
        roles = config.actor_rollout_ref
        if config.prm.model.path != (roles.ref.model.path or roles.model.path):
            raise ConfigError(
                "The PRM must start as the reference: set actor_rollout_ref.ref.model.path to prm.model.path."
            )

    def init_workers(self, placement: Placement) -> None:
        super().init_workers(placement)
        self.prm = placement.group(TrainedWorker, self.config, self.config.prm, own=self.config.prm)

    def columns_needed(self) -> set[str]:
        return super().columns_needed() | {"ref_log_prob"}

    def annotate(self, batch: DataProto) -> DataProto:
        batch, prm = super().annotate(batch), self.config.prm
        outcomes = batch["token_level_scores"].sum(-1)
        if outcomes.min() < 0 or outcomes.max() > 1:
            raise ConfigError("PRIME reads a score as the probability of being right: keep the reward within 0 and 1.")
        self.recorder.add(self.update_role("prm", self.prm, prm, batch, OutcomeLoss(prm.beta)))
        return batch.union(self.prm.infer(batch, prm_log_prob="log_probs"))

    def compute_advantages(self, batch: DataProto) -> DataProto:
        batch = super().compute_advantages(batch)
        mask = batch["response_mask"].bool()
        process = process_returns(batch["prm_log_prob"] - batch["ref_log_prob"], mask, batch["uid"])
        batch["returns"] = batch["advantages"] + self.config.prm.weight * process
        batch["advantages"] = masked_whiten(batch["returns"], mask)
        return batch


if __name__ == "__main__":
    run(PrimeTrainer, schema=PrimeConfig, files=[Path(__file__).with_name("config.yaml")])
