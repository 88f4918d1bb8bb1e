"""Forward passes over a `Mixer`: any model's own, and a tuned one of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hybridrl.engine.hf.mixing import layer_window, mixing
from hybridrl.engine.hf.parts import language_part
from hybridrl.engine.hf.vision import Sight, Vision, with_features
from hybridrl.engine.tree.attention import Attend, LayerSpec
from hybridrl.engine.tree.mixer import Mixer
from hybridrl.rollout.native.kernels.plain import Kernels, Projection

FAMILIES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
LANGUAGE_PARTS = ("LlamaModel",)  # Of vision-language models.
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # The others look at the positions on the host.


def _fuse(*linears: nn.Linear) -> Projection:
    """Linear layers with their tensors joined. The layers keep views of them, so weights load under their own names."""
    bias = None if linears[0].bias is None else _join([linear.bias for linear in linears])
    return Projection(_join([linear.weight for linear in linears]), bias)


def _join(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(parameters) == 1:
        return parameters[0].data
    joined = torch.cat([p.data for p in parameters])
    for parameter, view in zip(parameters, joined.split([len(p) for p in parameters]), strict=True):
        parameter.data = view
    return joined


class _Layer:
    def __init__(self, layer: Any, index: int, config: Any, kernels: Kernels) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = _fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = _fuse(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = _fuse(attention.o_proj), _fuse(mlp.down_proj)
        self.norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.qk_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
        self.heads, self.size = [config.num_attention_heads, config.num_key_value_heads], attention.head_dim
        self.kernels, self.eps = kernels, config.rms_norm_eps
        self.spec = LayerSpec(index, attention.scaling, layer_window(config, index))

    def norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return self.kernels.norm(x, weight, self.eps)

    def attention(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend) -> torch.Tensor:
        qkv = self.kernels.linear(self.norm(x, self.norms[0]), self.qkv).view(len(x), -1, self.size)
        qk, v = qkv.split_with_sizes([sum(self.heads), self.heads[1]], 1)
        if self.qk_norms is not None:
            qk = torch.cat(list(map(self.norm, qk.split_with_sizes(self.heads, 1), self.qk_norms)), 1)
        q, k = self.kernels.rotate(qk, cos, sin).split_with_sizes(self.heads, 1)
        return attend(q, k, v, self.spec).flatten(1)

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> None:
        kernels = self.kernels
        kernels.linear(attended, self.out, onto=x)
        kernels.linear(kernels.gate(kernels.linear(self.norm(x, self.norms[1]), self.gate_up)), self.down, onto=x)


class OwnDecoder:
    """With `tuned`, its products on CPU are the kernels', since BLAS is slow with the few rows of a step."""

    def __init__(self, model: Any, kernels: Kernels, vision: Vision | None, tuned: bool) -> None:
        self.model, self.vision, self.kernels = model, vision, kernels
        self.projections: list[Projection] = []
        self._forwards: dict[nn.Module, Any] = {}
        modules = {*language_part(model).modules(), model.get_output_embeddings()}
        for module in modules if tuned and model.device.type == "cpu" else ():
            if type(module) is nn.Linear and module.weight.dtype == model.dtype:
                self.projections.append(projection := _fuse(module))
                self._forwards[module] = partial(self._linear, projection)

    def _linear(self, projection: Projection, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != projection.weight.dtype:
            raise TypeError(f"A linear layer in {projection.weight.dtype} is given {x.dtype}.")
        return self.kernels.linear(x.reshape(-1, x.shape[-1]), projection).view(*x.shape[:-1], -1)

    @contextmanager
    def _tuned(self) -> Iterator[None]:
        try:
            for module, forward in self._forwards.items():
                vars(module)["forward"] = forward
            yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, mixer: Mixer, wanted: Any, sight: Sight | None = None
    ) -> torch.Tensor:
        with ExitStack() as stack:
            stack.enter_context(mixing(mixer))
            stack.enter_context(self._tuned())
            if self.vision and sight:
                stack.enter_context(self.vision.showing(sight))
            if wanted is not None:
                head = self.model.get_output_embeddings()
                stack.enter_context(head.register_forward_pre_hook(lambda _, states: states[0][:, wanted]))
            return self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False).logits[0]


class FusedDecoder:
    """Fused projections, and little between the products."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.base, self.kernels = model.get_decoder(), kernels
        self.layers = [_Layer(layer, i, self.base.config, kernels) for i, layer in enumerate(self.base.layers)]
        self.head = _fuse(model.lm_head)
        self.capturable = kernels.capturable and self.base.rotary_emb.rope_type in _STATIC_ROPE
        self.projections = [self.head, *(p for x in self.layers for p in (x.qkv, x.out, x.gate_up, x.down))]

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, mixer: Mixer, wanted: Any, sight: Sight | None = None
    ) -> torch.Tensor:
        x = with_features(self.base.embed_tokens(tokens), sight) if sight else self.base.embed_tokens(tokens)
        cos, sin = (part[0].contiguous() for part in self.base.rotary_emb(x, positions[None]))
        sin[:, : sin.shape[1] // 2].neg_()  # With the sign here, rotating a half is a roll.
        for layer in self.layers:
            attended = layer.attention(x, cos, sin, mixer.attend)
            if wanted is not None and layer is self.layers[-1]:
                x, attended = x[wanted], attended[wanted]
            layer.finish(x, attended)
        return self.kernels.linear(self.layers[-1].norm(x, self.base.norm.weight), self.head)
