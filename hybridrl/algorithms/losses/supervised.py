"""What supervised training minimises. As in `objectives`, losses and metrics add up over micro-batches and ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hybridrl.algorithms.masked import LOSS_AGG_MODES, agg_loss, zero_masked
from hybridrl.errors import ConfigError
from hybridrl.runtime.options import Section, option

Metrics = dict[str, Tensor]


@dataclass
class SFTLossConfig(Section):
    loss_type: str = option(
        "nll", "The negative log-likelihood; `dft` weighs each token's by its probability.", choices=("nll", "dft")
    )
    loss_agg_mode: str = option("token-mean", "How per-token losses become one number.", choices=LOSS_AGG_MODES)


class SFTLoss:
    outputs: tuple[str, ...] = ("log_probs",)
    columns: tuple[str, ...] = ("response_mask",)

    def __init__(self, config: SFTLossConfig) -> None:
        self.config = config

    def __call__(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor], info: Mapping[str, Any]
    ) -> tuple[Tensor, Metrics]:
        mask = batch["response_mask"].bool()
        log_probs = zero_masked(outputs["log_probs"], mask)
        losses = -log_probs * log_probs.detach().exp() if self.config.loss_type == "dft" else -log_probs
        loss = agg_loss(losses, mask, self.config.loss_agg_mode, **info)
        return loss, {"train/loss": loss.detach()}


def _paired_rows(batch: Mapping[str, Tensor]) -> Tensor:
    """Each pair's chosen and rejected row, from rows in any order. Those of a pair have the same `bond`."""
    bond, chosen = batch["bond"], batch["chosen"].bool()
    winners, losers = (rows[bond[rows].argsort()] for rows in (chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]))
    if not torch.equal(bond[winners], bond[losers]):
        raise ValueError("Each chosen reply must be in one micro-batch with its rejected one.")
    return torch.stack([winners, losers], 1)


class Pairs(NamedTuple):
    """Each is `(pairs, 2)`: the chosen reply, then the rejected one."""

    log_probs: Tensor
    log_ratios: Tensor  # Of the policy to the reference.
    lengths: Tensor

    @classmethod
    def of(cls, log_probs: Tensor, batch: Mapping[str, Tensor]) -> "Pairs":
        rows, mask = _paired_rows(batch), batch["response_mask"].bool()
        log_probs = zero_masked(log_probs, mask)
        # Token by token first: the difference of two long sums would lose its digits.
        log_ratios = (log_probs - zero_masked(batch["ref_log_prob"], mask)).sum(-1)
        return cls(log_probs.sum(-1)[rows], log_ratios[rows], mask.sum(-1).clamp(min=1)[rows])

    @property
    def margin(self) -> Tensor:
        return self.log_ratios[:, 0] - self.log_ratios[:, 1]

    @property
    def margin_per_token(self) -> Tensor:
        return self._replace(log_ratios=self.log_ratios / self.lengths).margin


def _logistic(logits: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * logsigmoid(logits) - flipped * logsigmoid(-logits)


# The loss of each pair, from the pairs, beta and the label smoothing.
_PAIR_LOSSES: dict[str, Callable[[Pairs, float, float], Tensor]] = {
    "sigmoid": lambda pairs, beta, noise: _logistic(beta * pairs.margin, noise),
    "sigmoid_norm": lambda pairs, beta, noise: _logistic(beta * pairs.margin_per_token, noise),
    "robust": lambda pairs, beta, noise: _logistic(beta * pairs.margin, -noise / (1 - 2 * noise)),
    "hinge": lambda pairs, beta, _: (1 - beta * pairs.margin).relu(),
    "ipo": lambda pairs, beta, _: (pairs.margin_per_token - 0.5 / beta).square(),
    "apo_zero": lambda pairs, beta, _: 1 + (beta * pairs.log_ratios).sigmoid().diff()[:, 0],
}
_SMOOTHED = ("sigmoid", "sigmoid_norm", "robust")


@dataclass
class DPOLossConfig(Section):
    beta: float = option(0.1, "The scale of the implicit reward; a larger one keeps closer to the reference.", above=0)
    loss_type: str = option("sigmoid", "The loss of a pair, under TRL's names.", choices=tuple(_PAIR_LOSSES))
    label_smoothing: float = option(0.0, "The share of pairs that are taken to be labelled wrongly.", at_least=0)
    sft_coef: float = option(0.0, "The factor on an added SFT loss, the chosen tokens' mean.", at_least=0)

    def check(self) -> None:
        if self.label_smoothing >= 0.5:
            raise ConfigError(f"dpo.label_smoothing must be below 0.5, not {self.label_smoothing}.")
        if self.label_smoothing and self.loss_type not in _SMOOTHED:
            raise ConfigError(f"dpo.label_smoothing needs one of these as dpo.loss_type: {', '.join(_SMOOTHED)}.")


class DPOLoss:
    """Its `info` counts the whole batch's `pairs` and `chosen_tokens`."""

    outputs: tuple[str, ...] = ("log_probs",)
    columns: tuple[str, ...] = ("response_mask", "ref_log_prob", "bond", "chosen")

    def __init__(self, config: DPOLossConfig) -> None:
        self.config = config

    def measures(self, pairs: Pairs) -> Metrics:
        """One value for each pair. The `loss` is without the SFT term."""
        config = self.config
        rewards = config.beta * pairs.log_ratios
        return {
            "loss": _PAIR_LOSSES[config.loss_type](pairs, config.beta, config.label_smoothing),
            "accuracy": (pairs.margin > 0).float(),
            "chosen_likelier": (pairs.log_probs[:, 0] > pairs.log_probs[:, 1]).float(),
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": config.beta * pairs.margin,
            "logps/chosen": pairs.log_probs[:, 0],
            "logps/rejected": pairs.log_probs[:, 1],
        }

    def __call__(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor], info: Mapping[str, Any]
    ) -> tuple[Tensor, Metrics]:
        pairs = Pairs.of(outputs["log_probs"], batch)
        shares = {name: values.sum() / info["pairs"] for name, values in self.measures(pairs).items()}
        if self.config.sft_coef:
            shares["sft_loss"] = -pairs.log_probs[:, 0].sum() / info["chosen_tokens"]
            shares["loss"] = shares["loss"] + self.config.sft_coef * shares["sft_loss"]
        return shares["loss"], {f"train/{name}": share.detach() for name, share in shares.items()}


@dataclass
class RewardModelLossConfig(Section):
    center_rewards_coefficient: float = option(
        0.0, "The factor on the squared sum of a pair's scores, which keeps them around 0.", at_least=0
    )


class RewardModelLoss:
    """Bradley-Terry: -log sigmoid(the chosen reply's score - the rejected one's)."""

    outputs: tuple[str, ...] = ("values",)
    columns: tuple[str, ...] = ("bond", "chosen")

    def __init__(self, config: RewardModelLossConfig) -> None:
        self.config = config

    def measures(self, values: Tensor, batch: Mapping[str, Tensor]) -> Metrics:
        """One value for each pair."""
        chosen, rejected = values[:, 0][_paired_rows(batch)].unbind(1)
        margin = chosen - rejected
        loss = -logsigmoid(margin) + self.config.center_rewards_coefficient * (chosen + rejected).square()
        return {"loss": loss, "accuracy": (margin > 0).float(), "margin": margin, "mean_score": (chosen + rejected) / 2}

    def __call__(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor], info: Mapping[str, Any]
    ) -> tuple[Tensor, Metrics]:
        shares = {name: each.sum() / info["pairs"] for name, each in self.measures(outputs["values"], batch).items()}
        return shares["loss"], {f"train/{name}": share.detach() for name, share in shares.items()}
