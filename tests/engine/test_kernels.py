"""What the engine does around FlashAttention and Liger. Stand-ins take the place of their device kernels."""

import inspect
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from transformers.models.llama import modeling_llama

from hybridrl.engine.hf import optional_kernels as kernels
from hybridrl.engine.kernels import cpu_attention
from hybridrl.engine.tree import attention
from hybridrl.errors import ConfigError
from tests.engine.ranks import build, step
from tests.oracle import random_batch, relative_error

BATCH = random_batch()
FLASH = {"attn_implementation": "flash_attention_2"}


def varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size, softcap
):
    """`flash_attn_varlen_func` as flash-attn 2.8 documents it: masks are aligned with the last key."""
    assert causal and q.shape[-1] == v.shape[-1] and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() == max_seqlen_q and cu_seqlens_k.diff().max() == max_seqlen_k
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    parts = []
    for queries, keys, values in zip(q.split(cu_seqlens_q.diff().tolist()), k, v, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        back = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (back < 0) | (back > (window_size[0] if window_size[0] >= 0 else len(keys)))
        parts.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(parts)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(kernels, "unserved", lambda *_: None)
    return lambda module, **members: monkeypatch.setitem(
        sys.modules, module, SimpleNamespace(**members) if members else None
    )


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_flash_attention_gets_the_tree_as_sequences(alone, tiny, install, family):
    calls = []
    install("flash_attn", flash_attn_varlen_func=lambda *args, **kwargs: calls.append(1) or varlen(*args, **kwargs))
    engine = alone(build, tiny(family), override_config=FLASH)
    calls.clear()
    assert relative_error(step(engine, BATCH)[0], step(alone(build, tiny(family)), BATCH)[0]) < 1e-4
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_pytorchs_variable_length_attention_gets_the_tree_as_sequences(alone, tiny, monkeypatch, family):
    expected, calls = step(alone(build, tiny(family)), BATCH)[0], []

    def kernel(*tensors, scale, window_size, **options):
        calls.append(inspect.signature(varlen_attn).bind(*tensors, scale=scale, window_size=window_size, **options))
        assert calls[-1].arguments.get("enable_gqa") or "enable_gqa" not in calls[-1].signature.parameters
        return varlen(*tensors, scale, window_size[1] == 0, window_size, 0.0)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "_flash_serves", lambda *_: True)
    monkeypatch.setattr(cpu_attention, "library", lambda dtype: None)
    engine = alone(build, tiny(family))
    calls.clear()
    assert relative_error(step(engine, BATCH)[0], expected) < 1e-4 and len(calls) == 2


def test_a_flash_attention_that_is_wrong_is_left_out(alone, tiny, install, caplog):
    install("flash_attn", flash_attn_varlen_func=lambda *args, **kwargs: varlen(*args, **kwargs).flip(0))
    engine = alone(build, tiny("llama"), **FLASH)
    assert "runs without FlashAttention, because its outputs differ" in caplog.text
    assert engine.module.packed and engine.module.flash is None


@pytest.mark.parametrize(("scale", "note"), [(1, None), (2, "its outputs differ"), (None, "no kernels for llama")])
def test_liger_stays_only_if_it_is_right_and_only_in_its_model(alone, tiny, install, caplog, scale, note):
    mlp = modeling_llama.LlamaMLP

    def patch(model, **options):
        modeling_llama.LlamaMLP = None
        for layer in model.model.layers if scale else ():
            layer.mlp.forward = MethodType(lambda self, x: scale * mlp.forward(self, x), layer.mlp)

    install("liger_kernel.transformers.monkey_patch", _apply_liger_kernel_to_instance=patch)
    engine = alone(build, tiny("llama"), use_liger=True)
    assert modeling_llama.LlamaMLP is mlp
    assert (engine.model.model.layers[0].mlp.forward.__module__ == __name__) == (note is None)
    assert note in caplog.text if note else "Liger" not in caplog.text
    assert relative_error(step(engine, BATCH)[0], step(alone(build, tiny("llama")), BATCH)[0]) < 1e-4


def test_kernels_that_are_missing_are_named(alone, tiny, install, caplog):
    install("flash_attn")
    install("liger_kernel.transformers.monkey_patch")
    alone(build, tiny("llama"), use_liger=True, **FLASH)
    assert "flash-attn is not installed" in caplog.text and "liger-kernel is not installed" in caplog.text


def test_kernels_are_not_tried_on_a_cpu(alone, tiny, caplog):
    alone(build, tiny("llama"), use_liger=True, **FLASH)
    assert caplog.text.count("because it does not run on cpu") == 2
    with pytest.raises(ConfigError, match="must be one of"):
        build(tiny("llama"), override_config={"attn_implementation": "flash"})
