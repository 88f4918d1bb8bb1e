"""FlashAttention and Liger: kernels for accelerators, which are used if asked for, installed and right."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from hybridrl.engine.tree.attention import Flash, LayerSpec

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


def unsupported_reason(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this kernel cannot be tried here."""
    if reason := unserved(kernel, device, dtype):
        return reason
    module, package = _SOURCES[kernel]
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"{package} is not installed, or does not load ({error})"
    return None


def flash_package(kernel: str) -> Flash:
    function = importlib.import_module(_SOURCES[kernel][0]).flash_attn_varlen_func

    def attend(arguments: tuple[Any, ...], spec: LayerSpec) -> torch.Tensor:
        attended = function(
            *arguments,
            softmax_scale=spec.scale,
            causal=True,
            window_size=(-1, -1) if spec.window is None else (spec.window - 1, 0),
            softcap=spec.softcap or 0.0,
        )
        return attended[0] if isinstance(attended, tuple) else attended

    return attend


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
