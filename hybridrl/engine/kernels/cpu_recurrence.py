"""Gated linear recurrences over a prefix tree in C. The file of that name has the formula."""

import ctypes
import logging
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hybridrl.engine.kernels.compiled import compiled

logger = logging.getLogger(__name__)

LARGEST_STATE = 256 * 512  # It is on the stack.


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "decay", "rate", "out", "states", "bounds", "parents")),
        *((name, ctypes.c_int64) for name in ("segments", "heads", "k_size", "v_size", "decay_size", "delta")),
    )


@cache
def library() -> ctypes.CDLL | None:
    try:
        return compiled(Path(__file__).with_suffix(".c"), torch.float32, forward="p", backward="ppppppp")
    except OSError as error:
        logger.warning("Recurrent layers are slower without their own kernel: %s", error)
        return None


def serves(k: torch.Tensor, v: torch.Tensor) -> bool:
    return k.is_cpu and k.shape[-1] * v.shape[-1] <= LARGEST_STATE and library() is not None


def scan(
    inputs: tuple[torch.Tensor, ...], delta: bool, bounds: np.ndarray, parents: np.ndarray, states: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and each segment's last state, which has no gradient. Given `states`, it works in them."""
    q, k, v, decay, rate = inputs = tuple(x.float().contiguous() for x in inputs)
    shape = len(parents), *k.shape[1:], v.shape[2]
    states = v.new_empty(shape) if states is None else states
    # The kernel checks nothing.
    fits = q.shape == k.shape and k.shape[:2] == v.shape[:2] == rate.shape and decay.shape in (k.shape, rate.shape)
    if not (fits and bounds[-1] == len(k) and states.shape == shape and states.is_contiguous()):
        raise ValueError(f"Shapes {[tuple(x.shape) for x in (*inputs, states)]} do not fit {bounds[-1]} tokens.")
    return _Scan.apply(*inputs, states, (bounds, parents), delta), states


def _layer(ctx: Any, inputs: Any, out: torch.Tensor) -> Any:
    pointers = *(x.data_ptr() for x in (*inputs, out, ctx.states)), *(x.ctypes.data for x in ctx.tree)
    return ctypes.byref(_Layer(*pointers, *ctx.states.shape, inputs[3][0, 0].numel(), ctx.delta))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *inputs, ctx.states, ctx.tree, ctx.delta = arguments
        ctx.library, out = library(), torch.empty_like(inputs[2])
        ctx.library.forward(_layer(ctx, inputs, out))
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        inputs, d_out = ctx.saved_tensors, d_out.contiguous()
        gradients = [torch.empty_like(x) for x in inputs]
        if ctx.library.backward(_layer(ctx, inputs, d_out), *(x.data_ptr() for x in (d_out, *gradients))):
            raise MemoryError("There is no room for the states of a recurrent layer.")
        return *gradients, None, None, None
