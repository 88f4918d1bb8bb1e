"""On-policy distillation: on its own samples, the policy is pulled towards a teacher's distribution."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridrl.algorithms.config import ActorLossConfig
from hybridrl.algorithms.kl import get_kl_estimator
from hybridrl.algorithms.losses.objectives import ActorLoss, Metrics, additive, with_scale_factor
from hybridrl.algorithms.masked import agg_loss, masked_mean, zero_masked
from hybridrl.algorithms.registries import KL_ESTIMATORS, POLICY_LOSSES
from hybridrl.errors import ConfigError
from hybridrl.runtime.options import Section, option

EXACT, TOP_K = "full", "forward_kl_topk"
_KEY = "distillation.distillation_loss"


@dataclass
class DistillationLossConfig(Section):
    loss_mode: str = option(
        "k3",
        "An estimator of the reverse KL from the sampled token; `forward_kl_topk`, over the teacher's likeliest tokens;"
        " or `full`, the exact reverse KL.",
        choices=lambda: sorted({*KL_ESTIMATORS.list_available(), EXACT, TOP_K}),
    )
    topk: int = option(32, "The number of those tokens.", at_least=1)
    use_task_rewards: bool = option(True, "Add it to the RL loss; otherwise it is the only loss.")
    distillation_loss_coef: float = option(1.0, "Its factor beside the RL loss.", at_least=0)
    loss_max_clamp: float | None = option(None, "A bound on the size of one token's loss.", above=0)
    log_prob_min_clamp: float | None = option(None, "A floor for the log-probs of `forward_kl_topk`.")
    use_policy_gradient: bool = option(False, "Take minus a token's loss as its advantage, and not its gradient.")
    policy_loss_mode: str = option("vanilla", "The policy loss for that.", choices=POLICY_LOSSES.list_available)
    clip_ratio: float = option(0.2, "That loss's clip range.", above=0)
    clip_ratio_low: float | None = option(None, "Its lower side; unset, `clip_ratio`.", above=0)
    clip_ratio_high: float | None = option(None, "Its upper side; unset, `clip_ratio`.", above=0)

    def check(self) -> None:
        if self.loss_mode in ("k1", "kl") and not self.use_policy_gradient:
            raise ConfigError(
                f"The gradient of {_KEY}.loss_mode={self.loss_mode} does not depend on the teacher. Set "
                f"{_KEY}.use_policy_gradient=true, or choose k3."
            )


class DistillationLoss(ActorLoss):
    """The actor's loss with a teacher's term, or that term alone."""

    def __init__(self, config: ActorLossConfig, distillation: DistillationLossConfig) -> None:
        super().__init__(config)
        self.distillation, mode = distillation, distillation.loss_mode
        if not distillation.use_task_rewards:
            self.outputs = ("log_probs",)
            self.columns = (
                "response_mask",
                *("old_log_probs", "rollout_is_weights") * distillation.use_policy_gradient,
            )
        self.outputs += {EXACT: ("kl",), TOP_K: ("candidate_log_probs",)}.get(mode, ())
        self.columns += {EXACT: (), TOP_K: ("candidate_ids", "teacher_topk_log_probs")}.get(
            mode, ("teacher_log_probs",)
        )
        self._estimator = None if mode in (EXACT, TOP_K) else get_kl_estimator(mode)
        self._follows = POLICY_LOSSES.get(distillation.policy_loss_mode)
        self.skips_zero_advantage = False

    def __call__(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any], info: Mapping[str, Any]
    ) -> tuple[Tensor, Metrics]:
        own, mask, mode = self.distillation, batch["response_mask"].bool(), self.config.loss_agg_mode
        config = copy.copy(self.config)
        config.global_batch_info = with_scale_factor(info, config.loss_scale_factor)
        log_prob = zero_masked(outputs["log_probs"], mask)
        losses, means = self._divergence(outputs, log_prob, batch, mask)
        losses = zero_masked(losses, mask)
        means["distillation/kl"] = masked_mean(losses, mask)
        losses = losses if own.loss_max_clamp is None else losses.clamp(-own.loss_max_clamp, own.loss_max_clamp)
        if own.use_policy_gradient:
            config.clip_ratio = own.clip_ratio
            config.clip_ratio_low, config.clip_ratio_high = (
                side or own.clip_ratio for side in (own.clip_ratio_low, own.clip_ratio_high)
            )
            old = zero_masked(batch["old_log_probs"], mask) if "old_log_probs" in batch else log_prob.detach()
            weights = zero_masked(batch["rollout_is_weights"], mask) if "rollout_is_weights" in batch else None
            loss, _ = self._follows(
                old_log_prob=old,
                log_prob=log_prob,
                advantages=-losses.detach(),
                response_mask=mask,
                loss_agg_mode=mode,
                config=config,
                rollout_is_weights=weights,
            )
        else:
            loss = agg_loss(losses, mask, mode, **config.global_batch_info)
        loss, metrics = additive(loss, {"distillation/loss": loss}, means, mask, info)
        if not own.use_task_rewards:
            return loss, metrics
        task, task_metrics = super().__call__(outputs, batch, info)
        return task + own.distillation_loss_coef * loss, task_metrics | metrics

    def _divergence(
        self, outputs: Mapping[str, Tensor], log_prob: Tensor, batch: Mapping[str, Any], mask: Tensor
    ) -> tuple[Tensor, Metrics]:
        if self._estimator:
            return self._estimator(log_prob, zero_masked(batch["teacher_log_probs"], mask)), {}
        if self.distillation.loss_mode == EXACT:
            return outputs["kl"], {}
        student = outputs["candidate_log_probs"]
        padded = np.zeros(student.shape, np.float32)
        for row, given in zip(padded, batch["teacher_topk_log_probs"], strict=True):
            row[: len(given)] = given
        teacher = torch.from_numpy(padded).to(student.device)
        both = {"student": student, "teacher": teacher}
        masses = {f"distillation/{name}_mass": masked_mean(each.exp().sum(-1), mask) for name, each in both.items()}
        if (floor := self.distillation.log_prob_min_clamp) is not None:
            student, teacher = student.clamp(min=floor), teacher.clamp(min=floor)
        return (teacher.exp() * (teacher - student)).sum(-1).clamp(min=0), masses  # Over a part, it can be below 0.
