"""Reductions over the tokens that a mask selects. Whatever the other positions hold, NaN included, is ignored."""

import torch
from torch import Tensor

LOSS_AGG_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")

# exp(20) times any sane advantage is still far from overflowing fp32.
MAX_LOG_RATIO = 20.0


def clean(values: Tensor, mask: Tensor) -> Tensor:
    """`values` in at least fp32, with masked positions zeroed, and their gradient too. `mask *` would keep a NaN."""
    return torch.where(mask.bool(), values.to(torch.promote_types(values.dtype, torch.float32)), 0.0)


def masked_sum(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    return clean(values, mask).sum(axis)


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The mean over selected positions; 0 where there are none."""
    return masked_sum(values, mask, axis) / mask.count_nonzero(axis).clamp(min=1)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    squares = clean(clean(values, mask) - masked_mean(values, mask), mask).square()
    return squares.sum() / (mask.count_nonzero() - int(unbiased)).clamp(min=1)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Give the selected positions unit sample variance, and zero mean unless `shift_mean` is off. The rest are 0."""
    values, mask = torch.broadcast_tensors(values, mask.bool())
    if not mask.numel():
        return clean(values, mask)
    # Measured from one of the values, equal values are exact zeros; rounding noise would be scaled up 10,000 times.
    shifted = values - torch.where(mask, values.detach(), -torch.inf).max().nan_to_num(neginf=0.0)
    # In place from here, since a whole batch's tensor takes longer to allocate than to compute with.
    outside, count = ~mask, mask.count_nonzero()
    centred = shifted.to(torch.promote_types(shifted.dtype, torch.float32)).masked_fill_(outside, 0)
    centred.sub_(centred.sum() / count.clamp(min=1)).masked_fill_(outside, 0)
    variance = centred.square().sum() / (count - 1).clamp(min=1)
    whitened = centred / (variance + 1e-8).sqrt()
    return whitened if shift_mean else clean(whitened + masked_mean(values, mask), mask)


def agg_loss(
    loss_mat: Tensor,
    loss_mask: Tensor,
    loss_agg_mode: str,
    dp_size: int = 1,
    batch_num_tokens: int | Tensor | None = None,
    global_batch_size: int | Tensor | None = None,
    loss_scale_factor: float | None = None,
) -> Tensor:
    """Reduce per-token losses to a scalar.

    Given the whole mini-batch's tokens, non-empty rows and width, the result is this micro-batch's share of the
    mini-batch's loss. `dp_size` multiplies it, for an engine that averages gradients over ranks. The mode `none`,
    which no run can use, leaves the losses unreduced.
    """
    if loss_agg_mode == "none":
        return clean(loss_mat, loss_mask)
    if loss_agg_mode not in LOSS_AGG_MODES:
        raise ValueError(f"Unknown loss_agg_mode {loss_agg_mode!r}. Choices: {', '.join(LOSS_AGG_MODES)}.")
    rows = masked_sum(loss_mat, loss_mask, -1)
    lengths = loss_mask.count_nonzero(-1)
    if loss_agg_mode == "token-sum":
        return rows.sum() * dp_size
    if loss_agg_mode == "seq-mean-token-mean":
        rows = rows / lengths.clamp(min=1)
    elif loss_agg_mode == "seq-mean-token-sum-norm":
        rows = rows / (loss_scale_factor or max(loss_mask.shape[-1], 1))

    by_token = loss_agg_mode == "token-mean"
    count = batch_num_tokens if by_token else global_batch_size
    if count is None:
        if dp_size > 1:
            needed = "batch_num_tokens" if by_token else "global_batch_size"
            raise ValueError(f"{loss_agg_mode} over {dp_size} ranks needs {needed}: one rank cannot count the others.")
        count = lengths.sum() if by_token else lengths.count_nonzero()
    return rows.sum() * dp_size / at_least_one(count)


def at_least_one(count: int | Tensor) -> int | Tensor:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
