"""The CPU kernels of vLLM 0.33.0, in plain PyTorch."""

import importlib.metadata
import os

import torch
import torch.nn.functional as F
import vllm.envs

assert importlib.metadata.version("vllm") == "0.33.0", "This shim was written for vLLM 0.33.0."

# vLLM offers its FP8 kernel only where the processor has AMX, which the stand-in does not need.
torch.cpu._is_amx_tile_supported = lambda: True

# On CPU vLLM overwrites this setting with `spawn`, for thread binding. Each process then takes 15 s to import it again.
if start_method := os.environ.get("VLLM_WORKER_MULTIPROC_METHOD"):
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = start_method


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


@kernel
def init_cpu_memory_env(nodes):
    """Binds memory to NUMA nodes, which changes no result. It is a worker's first call, when vLLM is imported."""
    from vllm.v1.sample.ops import topk_topp_sampler as ops

    # The one kernel that Triton's interpreter cannot run. vLLM has its equal in PyTorch.
    ops.apply_top_k_top_p_triton = lambda logits, k, p, **hints: ops.apply_top_k_top_p_pytorch(logits, k, p)


@kernel
def compute_slot_mapping_kernel_impl(starts, positions, block_table, slots, block_size):
    rows = torch.repeat_interleave(starts.diff())
    positions = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, positions // block_size].long() * block_size + positions % block_size


@kernel
def get_scheduler_metadata(*args):
    """Deals attention out to threads."""
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *rest):
    tokens = (slots[: len(key)] >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[tokens], value[tokens]


@kernel
def cpu_attention_with_kv_cache(
    query, keys, values, output, starts, lengths, scale, causal, alibi, window, block_table, softcap, _, sinks, *rest
):
    assert causal and alibi is None and sinks is None and not softcap
    starts = starts.tolist()
    for row, length in enumerate(lengths.tolist()):
        blocks = block_table[row, : -(-length // keys.shape[2])]
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (keys, values))
        span = slice(starts[row], starts[row + 1])
        distance = torch.arange(length - (span.stop - span.start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (length if window < 0 else window))
        heads = query[None, span].transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, key, value, visible, scale=scale, enable_gqa=True)
        output[span] = mixed[0].transpose(0, 1)


@kernel
def rotary_embedding(positions, query, key, head_size, table, is_neox):
    cos, sin = table[positions][:, None].chunk(2, -1)
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.view(len(positions), -1, head_size)[..., : table.shape[1]]
        x, y = heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])
        turned_x, turned_y = x * cos - y * sin, y * cos + x * sin
        x.copy_(turned_x)
        y.copy_(turned_y)


@kernel
def greedy_argmax(logits):
    return logits.argmax(-1)


@kernel
def fused_gumbel_argmax(logits, seeds):
    noise = [torch.rand(logits.shape[1], generator=torch.Generator().manual_seed(seed)) for seed in seeds.tolist()]
    return (logits - (-torch.stack(noise).log()).log()).argmax(-1)


@kernel
def convert_weight_packed(weight):
    """Packing reverses the rows here, so that a weight that is packed twice, or never, gives wrong results."""
    return weight.view(torch.uint8).flip(-2).view(weight.dtype)


@kernel
def prepack_moe_weight(weight, output, isa):
    output.copy_(convert_weight_packed(weight))


@kernel
def weight_packed_linear(output, x, packed, bias, is_packed):
    output.copy_(F.linear(x, packed).flip(-1) + (0 if bias is None else bias))


@kernel
def cpu_fused_moe(output, x, w13, w2, w13_bias, w2_bias, shares, experts, skip_weighted, activation, isa):
    assert activation == "silu" and w13_bias is None and w2_bias is None and not skip_weighted
    output.zero_()
    for expert in experts[experts >= 0].unique().tolist():
        tokens, places = (experts == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], w13[expert]).flip(-1).chunk(2, -1)
        part = F.linear(F.silu(gate) * up, w2[expert]).flip(-1)
        output.index_add_(0, tokens, (part * shares[tokens, places, None]).to(output.dtype))


def dequantize(packed, scales, block, dtype):
    weight = convert_weight_packed(packed).float()
    scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (weight * scales[..., : weight.shape[-2], : weight.shape[-1]]).to(dtype)


@kernel
def fused_experts_cpu(output, x, w13, w2, shares, experts, method, scales13, scales2, zeros13, zeros2, _, block, *rest):
    w13, w2 = dequantize(w13, scales13, block, x.dtype).flip(-2), dequantize(w2, scales2, block, x.dtype).flip(-2)
    cpu_fused_moe(output, x, w13, w2, None, None, shares, experts, False, "silu", None)


# vLLM attaches a shape function to this one, so it must be a real operator.
torch.library.define(
    "_C::fp8_scaled_mm_cpu",
    "(Tensor x, Tensor packed, Tensor scales, int[] block, Tensor? bias, ScalarType dtype, bool is_packed) -> Tensor",
)


@torch.library.impl("_C::fp8_scaled_mm_cpu", "cpu")
def fp8_scaled_mm_cpu(x, packed, scales, block, bias, dtype, is_packed):
    assert is_packed
    return F.linear(x, dequantize(packed, scales, block, dtype), bias)
