"""The tuned forward pass of Llama, Mistral, Qwen2 and Qwen3: fused projections, and little between the products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hybridrl.engine.attention import Attend, LayerSpec, layer_window

FAMILIES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
LANGUAGE_PARTS = ("LlamaModel",)  # Of vision-language models.
_BLOCK, _FEW_ROWS = 32, 64


class Projection:
    """Linear layers with their tensors joined. The layers keep views of them, so weights load under their own names."""

    def __init__(self, *linears: nn.Linear) -> None:
        self.weight = _join([linear.weight for linear in linears])
        self.bias = None if linears[0].bias is None else _join([linear.bias for linear in linears])
        self.blocks: torch.Tensor | None = None
        self._blockable = self.weight.is_cpu and self.weight.dtype == torch.float32 and len(self.weight) % _BLOCK == 0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self._blockable or len(x) > _FEW_ROWS:
            return F.linear(x, self.weight, self.bias)
        # With few rows, BLAS spends longer repacking the weight than multiplying, unless it comes in thin blocks.
        if self.blocks is None:
            self.blocks = self.weight.unflatten(0, (-1, _BLOCK)).mT.contiguous()
        y = torch.bmm(x.expand(len(self.blocks), -1, -1), self.blocks).transpose(0, 1).flatten(1)
        return y if self.bias is None else y.add_(self.bias)


def _join(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(parameters) == 1:
        return parameters[0].data
    joined = torch.cat([p.data for p in parameters])
    for parameter, view in zip(parameters, joined.split([len(p) for p in parameters]), strict=True):
        parameter.data = view
    return joined


class _Layer:
    def __init__(self, layer: Any, index: int, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = Projection(attention.o_proj), Projection(mlp.down_proj)
        self.norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.qk_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
        self.heads, self.kv_heads, self.size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            attention.head_dim,
        )
        self.activation, self.eps = mlp.act_fn.forward, config.rms_norm_eps
        self.spec = LayerSpec(index, attention.scaling, layer_window(config, index))

    def norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, weight.shape, weight, self.eps)

    def attention(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend) -> torch.Tensor:
        qkv = self.qkv(self.norm(x, self.norms[0])).unflatten(1, (-1, self.size))
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        if self.qk_norms is not None:
            qk = torch.cat(list(map(self.norm, qk.split([self.heads, self.kv_heads], 1), self.qk_norms)), 1)
        q, k = torch.addcmul(qk * cos, qk.roll(self.size // 2, -1), sin).split([self.heads, self.kv_heads], 1)
        return attend(q, k, v, self.spec).flatten(1)

    def rest(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        x = self.out(attended).add_(x)
        gate, up = self.gate_up(self.norm(x, self.norms[1])).chunk(2, -1)
        return self.down(self.activation(gate).mul_(up)).add_(x)


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self.base = model.get_decoder()
        self.layers = [_Layer(layer, i, self.base.config) for i, layer in enumerate(self.base.layers)]
        self.head = Projection(model.lm_head)

    def forget_weights(self) -> None:
        """Drop the blocked copies, which are made again from the weights when next needed."""
        for projection in (self.head, *(p for x in self.layers for p in (x.qkv, x.out, x.gate_up, x.down))):
            projection.blocks = None

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, wanted: torch.Tensor | None
    ) -> torch.Tensor:
        x = tokens if tokens.is_floating_point() else self.base.embed_tokens(tokens)
        cos, sin = (part.transpose(0, 1) for part in self.base.rotary_emb(x, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # With the sign here, rotating a half is a roll.
        for layer in self.layers:
            attended = layer.attention(x, cos, sin, attend)
            if wanted is not None and layer is self.layers[-1]:
                x, attended = x[wanted], attended[wanted]
            x = layer.rest(x, attended)
        return self.head(self.base.norm(x))
