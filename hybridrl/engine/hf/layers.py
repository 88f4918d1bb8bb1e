"""Norms, rotary embeddings and gates of Llama, Mistral, Qwen2 and Qwen3 in fewer passes over memory."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F

from hybridrl.engine.hf.mixing import MIXER, layer_window
from hybridrl.engine.kernels import cpu_layers
from hybridrl.engine.tree.attention import LayerSpec

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_tunable(config: Any) -> bool:
    return config.get_text_config().model_type in FAMILIES


def tune_layers(model: Any, device: torch.device, dtype: torch.dtype) -> Callable[[], None]:
    """For a model that runs as one stream. Its linear layers stay as they are. Returns the function that undoes it."""
    if device.type == "cpu":
        cpu_layers.library(dtype)  # Without a compiler it fails here, and not amid the collectives of a pass.
    files = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
    changed = []
    for module in model.modules():
        for suffix, forward in (("RMSNorm", _norm), ("Attention", _attention), ("MLP", _mlp)):
            if type(module).__module__ in files and type(module).__name__.endswith(suffix):
                module.forward = MethodType(forward, module)
                changed.append(module)

    def undo() -> None:
        for module in changed:
            del module.forward

    return undo


def _norm(self: Any, x: torch.Tensor) -> torch.Tensor:
    if cpu_layers.serves(x, self.weight):
        return cpu_layers.Norm.apply(x, self.weight, self.variance_epsilon)
    return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: torch.Tensor) -> torch.Tensor:
    if self.config.hidden_act != "silu" or not cpu_layers.serves(x, self.gate_proj.weight):
        return type(self).forward(self, x)
    return self.down_proj(cpu_layers.Gate.apply(self.gate_proj(x), self.up_proj(x)))


def _attention(self: Any, hidden_states: torch.Tensor, position_embeddings: Any, **_: Any) -> Any:
    x, (cos, sin) = hidden_states.squeeze(0), (part.transpose(0, 1) for part in position_embeddings)
    q, k, v = (linear(x).unflatten(1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj))
    if hasattr(self, "q_norm"):
        q, k = self.q_norm(q), self.k_norm(k)
    spec = LayerSpec(self.layer_idx, self.scaling, layer_window(self.config, self.layer_idx))
    attended = MIXER.get().attend(_Rotate.apply(q, cos, sin), _Rotate.apply(k, cos, sin), v, spec)
    return self.o_proj(attended.flatten(1)).unsqueeze(0), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    if cpu_layers.serves(x, cos):
        return cpu_layers.rotate(x.contiguous(), x.new_empty(x.shape), cos.contiguous(), sin.contiguous(), direction)
    result, half = x * cos, x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., :half], value=direction)
    return result
