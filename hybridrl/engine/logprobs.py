"""Log-probs and entropy from hidden states, with logits formed a chunk at a time, forward and backward."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# In logits. A chunk on CPU stays near the cache's size; one on an accelerator keeps it busy.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 24, 1 << 27
# This many log-probs are kept for the backward pass; the chunks beyond them are computed again.
KEPT = 1 << 27


class VocabShard(NamedTuple):
    """This rank's rows of an output layer that is split over `group`. The states' gradient is then its share only."""

    group: dist.ProcessGroup
    start: int
    rows: int


@dataclass(frozen=True)
class LogitMap:
    """From the output layer's product to the logits that are sampled from."""

    vocab_size: int  # Rows beyond the tokenizer's are padding, which no policy may draw.
    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    shard: VocabShard | None = None

    @property
    def rows(self) -> int:
        """How many of this rank's rows of the output layer count."""
        return max(0, min(self.shard.rows, self.vocab_size - self.shard.start)) if self.shard else self.vocab_size

    @property
    def width(self) -> int:
        """The most that any rank has, so that all cut their chunks alike."""
        return min(self.shard.rows, self.vocab_size) if self.shard else self.vocab_size

    @classmethod
    def of(cls, config: Any, vocab_size: int, temperature: float) -> "LogitMap":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(vocab_size, temperature, scale, getattr(config, "final_logit_softcapping", None))


def token_log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sources: np.ndarray,
    targets: torch.Tensor,
    logit_map: LogitMap,
    outputs: Collection[str],
) -> dict[str, torch.Tensor]:
    """For each n, the log-prob of `targets[n]` after `hidden[sources[n]]`, and other facts of that distribution.

    `entropy`, and `sum_pi_squared`, which has no gradient, are zeros unless `outputs` names them.
    `sources` is sorted. A state that predicts several targets, as a shared prompt's last does, gets its logits once.
    """
    distinct, rows = np.unique(sources, return_inverse=True)
    size = _chunk_rows(hidden, logit_map)
    chunks: list[tuple[slice, Any]] = [
        (slice(start, start + size), slice(*np.searchsorted(rows, [start, start + size])))
        for start in range(0, len(distinct), size)
    ]
    if logit_map.shard:
        targets = targets - logit_map.shard.start
        here = (targets >= 0) & (targets < logit_map.rows)
        chunks = [(own, theirs.start + here[theirs].nonzero()[:, 0]) for own, theirs in chunks]
    states = hidden.index_select(0, torch.from_numpy(distinct).to(hidden.device))
    index = torch.from_numpy(rows).to(hidden.device)
    keep = KEPT if torch.is_grad_enabled() and logit_map.softcap is None else 0
    log_probs, entropy, squares = _Head.apply(states, weight, bias, index, targets, chunks, logit_map, outputs, keep)
    return {"log_probs": log_probs, "entropy": entropy[index], "sum_pi_squared": squares[index]}


class Readout(NamedTuple):
    """A model's distribution at each scored token, before it is spread over the vocabulary."""

    states: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    logit_map: LogitMap


def exact_kl(policy: Readout, other: Readout) -> torch.Tensor:
    """KL(policy || other) at each token, over the whole vocabulary."""

    def chunk(mine: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        log_p, log_q = _log_softmax(mine, *policy[1:])[0], _log_softmax(theirs, *other[1:])[0]
        part = (log_p.exp() * (log_p - log_q)).sum(-1)
        return sum_parts(part, policy.logit_map.shard.group) if policy.logit_map.shard else part

    size = _chunk_rows(policy.states, policy.logit_map)
    pairs = zip(policy.states.split(size), other.states.split(size), strict=True)
    return torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs])


def sum_parts(part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """The sum over ranks that will all compute the same loss from it, so that each part takes its gradient as it is."""
    return _Sum.apply(part, group, False)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, group: dist.ProcessGroup, sum_gradients: bool) -> torch.Tensor:
        ctx.group, ctx.sum_gradients = group, sum_gradients
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return _Sum.apply(gradient, ctx.group, True) if ctx.sum_gradients else gradient, None, None


def _normalise(logits: torch.Tensor, shard: VocabShard | None) -> torch.Tensor:
    if shard is None:
        return logits.log_softmax(-1)
    own = logits.logsumexp(-1, keepdim=True)
    dist.all_reduce(top := own.detach().clone(), dist.ReduceOp.MAX, shard.group)
    return logits - (top + _Sum.apply((own - top).exp(), shard.group, True).log())


def _chunk_rows(states: torch.Tensor, logit_map: LogitMap) -> int:
    return max(1, (CPU_CHUNK if states.device.type == "cpu" else ACCELERATOR_CHUNK) // logit_map.width)


def _log_softmax(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, m: LogitMap
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A chunk's log-probs, and under a soft cap the tanh, which the derivative needs."""
    logits = F.linear(states, weight[: m.rows], None if bias is None else bias[: m.rows]).float()
    if m.softcap is not None:
        tanh = logits.mul_(m.scale / m.softcap).tanh_()
        return _normalise(tanh * (m.softcap / m.temperature), m.shard), tanh
    if m.scale != m.temperature:
        logits.mul_(m.scale / m.temperature)
    return _normalise(logits, m.shard), None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor,
        targets: torch.Tensor,
        chunks: list[tuple[slice, Any]],
        logit_map: LogitMap,
        outputs: Collection[str],
        keep: int,
    ) -> tuple[torch.Tensor, ...]:
        picked = states.new_zeros(len(targets), dtype=torch.float32)
        entropy, squares = (states.new_zeros(len(states), dtype=torch.float32) for _ in range(2))
        ctx.kept = {}
        for own, theirs in chunks:
            log_p, _ = _log_softmax(states[own], weight, bias, logit_map)
            picked[theirs] = log_p[rows[theirs] - own.start, targets[theirs]]
            if "entropy" in outputs:
                entropy[own] = -log_p.exp().mul_(log_p).sum(-1)
            if "sum_pi_squared" in outputs:
                squares[own] = log_p.exp().square_().sum(-1)
            if (keep := keep - len(log_p) * logit_map.width) >= 0:
                ctx.kept[own.start] = log_p
        if logit_map.shard:
            for part in (picked, entropy, squares):
                dist.all_reduce(part, group=logit_map.shard.group)
        ctx.save_for_backward(states, weight, bias, rows, targets, entropy)
        ctx.chunks, ctx.logit_map = chunks, logit_map
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(squares)
        return picked, entropy, squares

    @staticmethod
    def backward(ctx: Any, d_picked: torch.Tensor | None, d_entropy: torch.Tensor | None, _: Any) -> tuple[Any, ...]:
        states, weight, bias, rows, targets, entropy = ctx.saved_tensors
        m: LogitMap = ctx.logit_map
        slope = m.scale / m.temperature
        d_picked = entropy.new_zeros(len(targets)) if d_picked is None else d_picked * slope
        d_total = torch.zeros_like(entropy).index_add_(0, rows, d_picked)
        d_states = torch.empty_like(states)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for own, theirs in ctx.chunks:
            log_p, tanh = ctx.kept.pop(own.start, None), None
            if log_p is None:
                log_p, tanh = _log_softmax(states[own], weight, bias, m)
            # d log p[y] = onehot(y) - p, and d entropy = -p (log p + entropy).
            factor = -d_total[own, None]
            if d_entropy is not None:
                factor = (log_p + entropy[own, None]).mul_(-slope * d_entropy[own, None]).add_(factor)
            d_logits = log_p.exp_().mul_(factor)
            d_logits.index_put_((rows[theirs] - own.start, targets[theirs]), d_picked[theirs], accumulate=True)
            if tanh is not None:
                d_logits.mul_(1 - tanh.square_())
            if d_bias is not None:
                d_bias[: m.rows] += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_states[own] = d_logits @ weight[: m.rows]
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight[: m.rows].addmm_(d_logits.T, states[own])
            elif d_weight is not None:
                d_weight[: m.rows] += d_logits.T @ states[own]
        return d_states, d_weight, d_bias, *[None] * 6
