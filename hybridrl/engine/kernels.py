"""FlashAttention and Liger: kernels for accelerators, which are used if asked for, installed and right."""

import importlib
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hybridrl.engine.attention import LayerSpec
from hybridrl.engine.packing import Stream

LIGER = "liger"
# The module that each is called through, and the package that has it.
_SOURCES = {
    "flash_attention_2": ("flash_attn", "flash-attn"),
    "flash_attention_3": ("flash_attn_interface", "FlashAttention 3"),
    LIGER: ("liger_kernel.transformers.monkey_patch", "liger-kernel"),
}


def is_flash(attention: str | None) -> bool:
    return attention != LIGER and attention in _SOURCES


def unserved(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" and (kernel != LIGER or device.type == "cpu"):
        return f"it does not run on {device.type}"
    return "it does not compute in float32" if kernel != LIGER and dtype == torch.float32 else None


def obstacle(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this kernel cannot be tried here."""
    if reason := unserved(kernel, device, dtype):
        return reason
    module, package = _SOURCES[kernel]
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"{package} is not installed, or does not load ({error})"
    return None


class FlashTreeAttention:
    """What `TreeAttention` computes, in one call of FlashAttention.

    Each unbranched run of the stream is a sequence whose keys are its ancestors and then itself. The kernel aligns
    its causal mask and its window with the last key, so they fall where the tree has them.
    """

    def __init__(self, kernel: str, stream: Stream) -> None:
        self._function = importlib.import_module(_SOURCES[kernel][0]).flash_attn_varlen_func
        bounds = np.flatnonzero(np.diff(stream.positions, prepend=-2, append=-2) != 1)
        keys = [np.concatenate([np.flatnonzero(stream.ends[:a] > a), np.arange(a, b)]) for a, b in pairwise(bounds)]
        self._arrays = np.concatenate(keys), bounds, np.cumsum([0, *map(len, keys)])
        self._longest = int(np.diff(bounds).max()), max(map(len, keys))
        self._tensors: list[torch.Tensor] = []

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec) -> torch.Tensor:
        self._tensors = self._tensors or [torch.from_numpy(a).to(q.device, torch.int32) for a in self._arrays]
        keys, query_bounds, key_bounds = self._tensors
        if len(keys) > len(k):
            k, v = k.index_select(0, keys), v.index_select(0, keys)
        size = v.shape[-1]
        attended = self._function(
            q,
            k,
            F.pad(v, (0, q.shape[-1] - size)) if size < q.shape[-1] else v,  # Latent attention has narrower values.
            cu_seqlens_q=query_bounds,
            cu_seqlens_k=key_bounds,
            max_seqlen_q=self._longest[0],
            max_seqlen_k=self._longest[1],
            softmax_scale=spec.scale,
            causal=True,
            window_size=(-1, -1) if spec.window is None else (spec.window - 1, 0),
            softcap=spec.softcap or 0.0,
        )
        return (attended[0] if isinstance(attended, tuple) else attended)[..., :size]


def apply_liger(model: Any) -> Callable[[], None]:
    """Have Liger patch this model's layers. Returns the function that undoes it."""
    layers = [(vars(module), dict(vars(module))) for module in model.modules()]
    # Liger also replaces names in transformers' modules, which would reach every other model in this process.
    files = {base.__module__ for module in model.modules() for base in type(module).__mro__} & sys.modules.keys()
    names = [(vars(sys.modules[f]), dict(vars(sys.modules[f]))) for f in files if f.startswith("transformers.models.")]

    def undo() -> None:
        for now, before in layers:
            now.clear()
            now.update(before)

    try:
        # Its rotary kernel exists only as such a replacement, and the output layer is computed in chunks already.
        importlib.import_module(_SOURCES[LIGER][0])._apply_liger_kernel_to_instance(
            model=model, rope=False, cross_entropy=False, fused_linear_cross_entropy=False, swiglu=True
        )
        if all(now.get("forward") is before.get("forward") for now, before in layers):
            raise NotImplementedError(f"it has no kernels for {model.config.model_type} models")
    except Exception:
        undo()
        raise
    finally:
        for now, before in names:
            now.update(before)
    return undo
