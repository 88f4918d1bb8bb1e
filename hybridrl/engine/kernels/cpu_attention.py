"""Attention over a prefix tree in C. It needs no mask, and no copy of a shared key."""

import ctypes
import logging
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hybridrl.engine.kernels.compiled import DTYPES, compiled
from hybridrl.engine.packing import Stream

logger = logging.getLogger(__name__)

LARGEST_HEAD = 512  # A task's buffers are on the stack.


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "log_sums")),
        *((name, ctypes.c_void_p) for name in ("positions", "ends", "horizons", "sinks")),
        *((name, ctypes.c_int64) for name in ("tokens", "kv_heads", "group", "k_size", "v_size", "window")),
        ("scale", ctypes.c_double),
    )


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    try:
        return compiled(Path(__file__).with_suffix(".c"), dtype, forward="p", backward="pppppi")
    except OSError as error:
        logger.warning("Attention is slower without its own kernel: %s", error)
        return None


def serves(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    fits = max(q.shape[-1], v.shape[-1]) <= LARGEST_HEAD and q.dtype == k.dtype == v.dtype and q.dtype in DTYPES
    return q.is_cpu and fits and library(q.dtype) is not None


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    stream: Stream,
    scale: float,
    window: int | None,
    horizons: np.ndarray | None = None,
    sinks: torch.Tensor | None = None,
) -> Any:
    tokens, heads, size = q.shape
    # The kernel checks nothing.
    if k.shape != (len(stream.ends), v.shape[1], size) or not tokens == len(k) == len(v) or heads % k.shape[1]:
        raise ValueError(f"Shapes {q.shape}, {k.shape} and {v.shape} do not fit {len(stream.ends)} tokens.")
    tree = stream.positions, stream.ends, np.arange(tokens) if horizons is None else horizons
    sinks = None if sinks is None else sinks.float().reshape(heads).contiguous()
    return _Attention.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), sinks, tree, scale, min(window or tokens, tokens)
    )


def _layer(ctx: Any, *tensors: torch.Tensor) -> Any:
    (tokens, heads, size), (_, kv_heads, value_size) = tensors[0].shape, tensors[2].shape
    sinks = None if ctx.sinks is None else ctx.sinks.data_ptr()
    pointers = *(x.data_ptr() for x in tensors), *(x.ctypes.data for x in ctx.tree), sinks
    return ctypes.byref(_Layer(*pointers, tokens, kv_heads, heads // kv_heads, size, value_size, ctx.window, ctx.scale))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: Any, tree: Any, scale: float, window: int
    ) -> torch.Tensor:
        ctx.tree, ctx.scale, ctx.window, ctx.library = tree, scale, window, library(q.dtype)
        ctx.sinks = None if sinks is None else sinks.detach().clone()  # FSDP frees the weight that it may be.
        out, log_sums = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.library.forward(_layer(ctx, q, k, v, out, log_sums))
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        q, k, v, out, log_sums = saved = [x.contiguous() for x in ctx.saved_tensors]
        parts = torch.get_num_threads() // math.gcd(torch.get_num_threads(), k.shape[1])  # So that no thread idles.
        _, d_q, d_k, d_v = gradients = (
            d_out.contiguous(),
            q.new_empty(q.shape),
            *(x.new_zeros(parts, *x.shape, dtype=torch.float32) for x in (k, v)),
        )
        ctx.library.backward(_layer(ctx, *saved), *(x.data_ptr() for x in gradients), parts)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((ctx.sinks - log_sums).exp() * torch.linalg.vecdot(out.float(), d_out.float())).sum(0)
        return d_q, d_k.sum(0), d_v.sum(0), d_sinks, None, None, None
