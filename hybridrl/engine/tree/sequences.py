"""A prefix tree as the sequences of variable length that FlashAttention takes."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hybridrl.engine.device import to_device
from hybridrl.engine.packing import Stream


def run_bounds(positions: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(positions, prepend=-2, append=-2) != 1)


def has_few_copies(positions: np.ndarray) -> bool:
    """Many short responses to a long prompt would need too many copies of its keys."""
    return bool(positions[run_bounds(positions)[:-1]].sum() <= 8 * len(positions))


class Copies(torch.autograd.Function):
    """`index_select`, whose gradient is summed in float32: a prompt's key has a copy for each response."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], gradient.float()).to(gradient.dtype), None


class Sequences:
    """Each unbranched run of the stream is a sequence, whose keys are copies of its ancestors' and then its own.

    The kernel aligns its causal mask and its window with the last key, so they fall where the tree has them.
    With `has_sinks`, each also begins with the key that follows the stream's.
    """

    def __init__(self, stream: Stream, device: torch.device, has_sinks: bool = False) -> None:
        bounds, path, keys = run_bounds(stream.positions), np.empty(0, np.int64), []
        for start, end in pairwise(bounds):
            keys.append(path := np.concatenate([path[: stream.positions[start]], np.arange(start, end)]))
        if has_sinks:
            keys = [np.append(len(stream.positions), each) for each in keys]
        self._keys = to_device(np.concatenate(keys), device)
        self._bounds = [to_device(x.astype(np.int32), device) for x in (bounds, np.cumsum([0, *map(len, keys)]))]
        self._longest = int(np.diff(bounds).max()), max(map(len, keys))

    def arguments(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, ...]:
        """The first seven, which all its variable-length functions take. The result may be wider than `v`."""
        if len(self._keys) > len(q):
            k, v = Copies.apply(k, self._keys), Copies.apply(v, self._keys)
        if v.shape[-1] < q.shape[-1]:  # Latent attention has narrower values.
            v = F.pad(v, (0, q.shape[-1] - v.shape[-1]))
        return q, k, v, *self._bounds, *self._longest
