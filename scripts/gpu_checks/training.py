"""The FSDP2 engine on a GPU: its gradients, its waits for the device, its memory and its speed."""

import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hybridrl import DataProto
from hybridrl.algorithms import ActorLoss
from hybridrl.algorithms.config import ActorLossConfig
from hybridrl.config.model import FSDPConfig, ModelConfig, OptimConfig
from hybridrl.engine import MicroBatching, attention, logprobs, shards
from hybridrl.engine.device import free_memory
from hybridrl.engine.fsdp import FSDPEngine

VOCAB = 512
SHAPE = dict(vocab_size=VOCAB, hidden_size=256, intermediate_size=512, num_hidden_layers=2, initializer_range=0.05)
SHAPE |= dict(num_attention_heads=4, num_key_value_heads=2)
# Every token takes every expert, or rounding would change the choice and hide all else.
EXPERTS = dict(moe_intermediate_size=128, num_experts_per_tok=4)
MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(tie_word_embeddings=True),
    "qwen2": dict(use_sliding_window=True, sliding_window=24, layer_types=["sliding_attention", "full_attention"]),
    "qwen3": dict(head_dim=128),
    "qwen3_moe": dict(EXPERTS, num_experts=4, norm_topk_prob=True),
    "deepseek_v3": dict(EXPERTS, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)
    | dict(num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64),
}
CAPPED: dict[str, dict[str, Any]] = {"gemma2": dict(head_dim=64, sliding_window=40)}
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}  # The second is several times its precision of 0.004, for each layer.
LOSS = ActorLoss(ActorLossConfig())


def groups(prompts: int, samples: int, prompt: int, response: int, shared: int = 0) -> DataProto:
    """Random tokens. All prompts begin with the same `shared` ones."""
    torch.manual_seed(0)
    rows, asked = prompts * samples, torch.randint(VOCAB, (prompts, prompt))
    asked[:, :shared] = asked[0, :shared].clone()
    tensors = {
        "prompts": asked.repeat_interleave(samples, 0),
        "responses": torch.randint(VOCAB, (rows, response)),
        "attention_mask": torch.ones(rows, prompt + response, dtype=torch.int64),
        "response_mask": torch.ones(rows, response, dtype=torch.int64),
        "advantages": torch.randn(rows, 1).repeat(1, response),
    }
    return DataProto.from_dict(tensors, meta_info={"global_batch_info": {"batch_num_tokens": rows * response}})


def _engine(path: str, device: torch.device, dtype: str = "bfloat16", **options: Any) -> FSDPEngine:
    engine = FSDPEngine(ModelConfig(path=path, compute_dtype=dtype, **options), FSDPConfig(), OptimConfig(), device)
    assert not engine.left_out, f"the start-up probe refused {engine.left_out}"
    return engine


def _saved(family: str, path: str, device: torch.device) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE | (MODELS | CAPPED)[family])
    (model := AutoModelForCausalLM.from_config(config, attn_implementation="eager")).save_pretrained(path)
    return model.to(device)


def _gradient(engine: FSDPEngine, batch: DataProto) -> torch.Tensor:
    engine.zero_grad()
    engine.forward_backward(batch, LOSS)
    return torch.cat([shards.local(parameter.grad).flatten() for parameter in engine.model.parameters()])


def _plain_log_probs(model: Any, batch: DataProto) -> torch.Tensor:
    prompts, responses = (batch[name].to(model.device) for name in ("prompts", "responses"))
    logits = model(torch.cat([prompts, responses], 1)).logits[:, prompts.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(2, responses[..., None])[..., 0]


def _plain_gradient(model: Any, batch: DataProto) -> torch.Tensor:
    loss = -(_plain_log_probs(model, batch) * batch["advantages"].to(model.device)).mean()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def gradients(device: torch.device) -> list[str]:
    """Against padded transformers in float32. The second tree has too many leaves for FlashAttention."""
    trees, lines = {True: groups(3, 4, 150, 70, shared=50), False: groups(1, 32, 600, 8)}, []
    for family in MODELS | CAPPED:
        with tempfile.TemporaryDirectory() as path:
            plain, errors = _saved(family, path, device), dict.fromkeys(TOLERANCE, 0.0)
            engines = {dtype: _engine(path, device, dtype) for dtype in TOLERANCE}
        for bushy, batch in trees.items():
            expected = _plain_gradient(plain, batch)
            for dtype, engine in engines.items():
                with (
                    patch.object(attention, "varlen_attn", side_effect=attention.varlen_attn) as flash,
                    patch.object(logprobs, "ACCELERATOR_CHUNK", 1 << 16),  # Several blocks, of which some are kept.
                    patch.object(logprobs, "KEPT", 1 << 16),
                ):
                    error = ((_gradient(engine, batch) - expected).norm() / expected.norm()).item()
                assert error < TOLERANCE[dtype], f"{family} in {dtype}: the gradient differs by {error:.2g}"
                assert flash.called == (bushy and dtype == "bfloat16" and family not in CAPPED), (family, dtype)
                errors[dtype] = max(errors[dtype], error)
        lines.append(f"{family} {errors['float32']:.1g} in float32, {errors['bfloat16']:.1%} in bfloat16")
    return lines


def inference(device: torch.device) -> list[str]:
    """Without gradients PyTorch takes other routes, one of them for a query that is alone in its block of 32 or 64."""
    with tempfile.TemporaryDirectory() as path:
        plain, engine = _saved("llama", path, device), _engine(path, device, "float32")
    batches = [groups(1, 1, 20, length - 19) for length in (32, 33, 64, 65, 129, 513)]
    gap = max((engine.infer(b)["log_probs"] - _plain_log_probs(plain, b).cpu()).abs().max().item() for b in batches)
    assert gap < TOLERANCE["float32"], f"a log-prob differs by {gap:.2g}"
    return [f"log-probs differ by {gap:.1g} at most"]


def softmax(device: torch.device) -> list[str]:
    """Triton's kernels against PyTorch's, at a real vocabulary's size. Most targets are likely ones, as in training."""
    from hybridrl.engine.triton_softmax import TritonSoftmax

    torch.manual_seed(0)
    with device:
        inputs = [x.bfloat16().requires_grad_() for x in (torch.randn(2000, 64), torch.randn(151936, 64))]
        pull = torch.randn(2, 2000)
    targets = (inputs[0] @ inputs[1].T)[:, :151665].argmax(1).cpu().numpy()
    targets[::5], names, results = 7, ("log_probs", "entropy", "sum_pi_squared"), []
    for kind in (TritonSoftmax, logprobs.Softmax):
        arguments = None, np.arange(2000), targets, logprobs.LogitMap(151665, 0.7), names, kind
        outputs = list(logprobs.token_log_probs(*inputs, *arguments).values())
        results.append([*outputs, *torch.autograd.grad((torch.stack(outputs[:2]) * pull).sum(), inputs)])
    errors = [((a - b).float().norm() / b.float().norm()).item() for a, b in zip(*results, strict=True)]
    assert max(errors[:3]) < 1e-4 and max(errors[3:]) < 5e-3, errors
    return [f"outputs differ by {max(errors[:3]):.1g}, gradients by {max(errors[3:]):.1g}"]


def _waits(work: Callable[..., object], *arguments: Any) -> list[str]:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in seen if "called a synchronizing" in str(each.message)]


def waits(device: torch.device) -> list[str]:
    """A pass waits to send its columns and to read its results, so no more often for more micro-batches."""
    batch, lines = groups(4, 4, 96, 64), []
    for family in ("qwen2", "qwen3", "gemma2"):
        with tempfile.TemporaryDirectory() as path:
            _saved(family, path, device)
            engine = _engine(path, device)
        engine.forward_backward(batch, LOSS)
        one, four = (
            _waits(engine.forward_backward, batch, LOSS, MicroBatching(rows), ("log_probs", "entropy"))
            for rows in (16, 4)
        )
        assert one and one == four, f"{family}: {len(four)} waits in four micro-batches, at {sorted(set(four))}"
        lines.append(f"{family} waits {len(one)} times in a pass of one micro-batch or of four")
    return lines


def recomputation(device: torch.device, path: str) -> list[str]:
    """With less and less memory, it keeps fewer layers, still fits, and gives the same gradient."""
    engine, batch, lines, kept = _engine(path, device), groups(7, 8, 256, 256), [], []
    assert engine.recomputation
    expected = _gradient(engine, batch)
    for room in (None, 24, 12):
        engine.zero_grad()
        torch.cuda.empty_cache()
        free = free_memory(device) or 0
        taken = torch.empty(max(0, free - (room << 30)) if room else 0, dtype=torch.uint8, device=device)
        error = ((_gradient(engine, batch) - expected).norm() / expected.norm()).item()
        kept.append(engine.recomputation.kept)
        lines.append(f"with {(free - len(taken)) / 2**30:.0f} GiB free, {kept[-1]} layers kept ({error:.1%} apart)")
        assert error < TOLERANCE["bfloat16"], lines[-1]
        del taken
    assert kept == sorted(kept, reverse=True) and kept[0] > kept[-1], lines
    return lines


def _update(engine: FSDPEngine, batch: DataProto) -> float:
    start = time.perf_counter()
    engine.forward_backward(batch, LOSS, observe=("log_probs", "entropy"))
    engine.optimizer_step(1e-6)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def speed(device: torch.device, path: str) -> list[str]:
    batch, lines = groups(14, 8, 256, 256), []
    variants: dict[str, dict[str, Any]] = {
        "defaults": {},
        "all recomputed": {"enable_gradient_checkpointing": True},
        "untuned layers": {"use_tuned_layers": False},
        "unshared prefixes": {"share_prefixes": False},
    }
    for name, options in variants.items():
        engine = _engine(path, device, **options)
        _update(engine, batch)
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(_update(engine, batch) for _ in range(3))
        lines.append(f"{name} {seconds:.3f} s and {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        del engine
        gc.collect()
    return lines
