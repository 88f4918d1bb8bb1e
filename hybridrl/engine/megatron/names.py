"""For each family, the Hugging Face tensors that each of Megatron's is made of."""

from typing import Literal, NamedTuple


class Source(NamedTuple):
    """How tensor parallelism splits it:

    whole    not at all
    rows     by rows, of which the last rank's may be padding
    columns  by columns
    gated    each rank has its rows of the first part, then its rows of the second
    grouped  by rows, after the parts are interleaved: each key head's queries, then its key, then its value
    """

    split: Literal["whole", "rows", "columns", "gated", "grouped"]
    parts: tuple[str, ...]


def _of(split: Literal["whole", "rows", "columns", "gated", "grouped"], *parts: str) -> Source:
    return Source(split, parts)


def _mlp(ours: str, theirs: str) -> dict[str, Source]:
    return {
        f"{ours}.linear_fc1.weight": _of("gated", f"{theirs}.gate_proj.weight", f"{theirs}.up_proj.weight"),
        f"{ours}.linear_fc2.weight": _of("columns", f"{theirs}.down_proj.weight"),
    }


def _norm(theirs: str, *ours: str) -> dict[str, Source]:
    """Transformer Engine keeps a norm inside the layer that follows it, so most have two names."""
    return dict.fromkeys(ours, _of("whole", f"{theirs}.weight"))


def _qkv(kind: str) -> dict[str, Source]:
    return {f"self_attention.linear_qkv.{kind}": _of("grouped", *(f"self_attn.{x}_proj.{kind}" for x in "qkv"))}


def _latent(kind: str, down: str) -> dict[str, Source]:
    up = f"self_attention.linear_{kind}_up_proj"
    return {
        f"self_attention.linear_{kind}_down_proj.weight": _of("whole", f"self_attn.{down}.weight"),
        f"{up}.weight": _of("rows", f"self_attn.{kind}_b_proj.weight"),
    } | _norm(f"self_attn.{kind}_a_layernorm", f"self_attention.{kind}_layernorm.weight", f"{up}.layer_norm_weight")


EMBEDDING = "model.embed_tokens.weight"
OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": _of("rows", EMBEDDING),
    "decoder.final_layernorm.weight": _of("whole", "model.norm.weight"),
    "output_layer.weight": _of("rows", "lm_head.weight"),
    "score.weight": _of("whole", "score.weight"),
}

_BLOCK = (
    {"self_attention.linear_proj.weight": _of("columns", "self_attn.o_proj.weight")}
    | _norm("input_layernorm", "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
    | _norm("post_attention_layernorm", "pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
    | _mlp("mlp", "mlp")
)
_QK_NORMS = _norm("self_attn.q_norm", "self_attention.q_layernorm.weight") | _norm(
    "self_attn.k_norm", "self_attention.k_layernorm.weight"
)
# An expert's tensors have the names of the files. In memory, transformers stacks them.
_EXPERTS = {"mlp.router.weight": _of("whole", "mlp.gate.weight")} | _mlp("mlp.experts", "mlp.experts.{expert}")
STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

IN_LAYERS = {
    "llama": _BLOCK | _qkv("weight"),
    "qwen2": _BLOCK | _qkv("weight") | _qkv("bias"),
    "qwen3": _BLOCK | _qkv("weight") | _QK_NORMS,
    "qwen3_moe": _BLOCK | _qkv("weight") | _QK_NORMS | _EXPERTS,
    "deepseek_v3": _BLOCK
    | _latent("q", "q_a_proj")
    | _latent("kv", "kv_a_proj_with_mqa")
    | _EXPERTS
    | _mlp("mlp.shared_experts", "mlp.shared_experts")
    | {
        "self_attention.linear_q_proj.weight": _of("rows", "self_attn.q_proj.weight"),
        "mlp.router.expert_bias": _of("whole", "mlp.gate.e_score_correction_bias"),
    },
}
