"""The native rollout's GPU path: Triton kernels over the paged cache, in CUDA graphs. The weights are random."""

import asyncio
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hybridrl.config.model import ModelConfig
from hybridrl.config.rollout import RolloutConfig
from hybridrl.engine.hf_model import distinct_weights
from hybridrl.rollout import GenerationRequest, GenerationResult, SamplingParams
from hybridrl.rollout.native import NativeRollout

DEVICE = torch.device("cuda")
# Qwen2.5-0.5B's shape.
FULL = dict(vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14)
FULL |= dict(num_key_value_heads=2, tie_word_embeddings=True)
# Its attention, under weights so large that a wrong key shows in the log-probs.
SMALL = FULL | dict(vocab_size=1000, num_hidden_layers=2, initializer_range=0.04, tie_word_embeddings=False)
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}


def _model(shape: dict[str, Any], family: str = "qwen2", dtype: str = "bfloat16", seed: int = 0) -> Any:
    torch.manual_seed(seed)
    with DEVICE:
        config = AutoConfig.for_model(family, **shape, bos_token_id=None, eos_token_id=None, pad_token_id=None)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def _rollout(model: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as path:
        model.config.save_pretrained(path)
        config = ModelConfig(path=path, compute_dtype=str(model.dtype).removeprefix("torch."))
        rollout: Any = NativeRollout(config, RolloutConfig(**options), range(model.config.vocab_size), DEVICE)
    rollout.load_weights(distinct_weights(model), 0)
    assert rollout.runner.kernels.name == "Triton", "the start-up probe refused the Triton kernels"
    return rollout


def _requests(prompts: int, samples: int, length: int, params: SamplingParams) -> list[GenerationRequest]:
    ids = np.random.default_rng(0).integers(1000, size=(prompts, length)).repeat(samples, 0)
    return [GenerationRequest(own, params, i, str(i)) for i, own in enumerate(ids.tolist())]


def _mixed() -> list[GenerationRequest]:
    """Prompts of several lengths, and responses that end at different times."""
    requests = _requests(5, 18, 300, SamplingParams(90, stop_token_ids=tuple(range(15))))
    return [replace(r, prompt_ids=r.prompt_ids[: 300 - i // 18 * 70]) for i, r in enumerate(requests)]


def _run(rollout: Any, requests: list[GenerationRequest]) -> list[GenerationResult]:
    return asyncio.run(rollout.generate(requests))


@torch.no_grad()
def _gap(models: list[Any], requests: list[GenerationRequest], results: list[GenerationResult]) -> float:
    """The mean distance from transformers' log-probs, each under the model of the token's version."""
    width, gaps = max(len(r.prompt_ids) + r.params.max_new_tokens for r in requests), []
    for request, result in list(zip(requests, results, strict=True))[::4]:
        text, at = [*request.prompt_ids, *result.token_ids], np.arange(len(result.token_ids))
        ids = torch.tensor([text + [0] * (width - len(text))], device=DEVICE)
        plain = torch.stack([model(ids).logits[0].float().log_softmax(-1) for model in models])
        expected = plain[result.versions, at + len(request.prompt_ids) - 1, result.token_ids].cpu().numpy()
        gaps += list(abs(expected - result.log_probs))
    gap = float(np.mean(gaps))
    assert gap < TOLERANCE[str(models[0].dtype).removeprefix("torch.")], f"log-probs differ by {gap:.2g}"
    return gap


def decoding_matches_transformers() -> str:
    lines, requests = [], _mixed()
    wide = SMALL | dict(head_dim=128, num_attention_heads=8)
    experts = dict(head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    cases = {  # Each with whether it runs in graphs.
        "Qwen2 in float32": (_model(SMALL, dtype="float32"), True),
        "Qwen2": (_model(SMALL), True),
        "Qwen3": (_model(wide, "qwen3"), True),
        "Gemma 2": (_model(SMALL | dict(head_dim=256, sliding_window=100), "gemma2"), False),
        "Qwen3-MoE in float32": (_model(SMALL | experts, "qwen3_moe", "float32"), False),
    }
    for name, (model, graphs) in cases.items():
        model.set_attn_implementation("eager")
        rollout = _rollout(model)
        assert bool(rollout.runner.graphs) == graphs, name
        results = _run(rollout, requests)
        lines.append(f"{name} {_gap([model], requests, results):.2g}")
        assert not graphs or _run(rollout, requests) == results, f"{name} does not repeat"
        if graphs and model.dtype == torch.float32:
            eager = _run(_rollout(model, enforce_eager=True), requests)
            same = sum(a.token_ids == b.token_ids for a, b in zip(eager, results, strict=True))
            assert same > 0.8 * len(results), f"only {same} responses are the same without graphs"
            lines[-1] += f" ({same} of {len(results)} responses are the same without graphs)"
    return "mean log-prob gaps: " + ", ".join(lines)


def decoding_after_updates_and_sleep() -> str:
    models, requests = [_model(SMALL, seed=seed) for seed in range(2)], _mixed()
    before = torch.cuda.memory_allocated()
    rollout = _rollout(models[0])

    async def interrupted() -> list[GenerationResult]:
        pending = asyncio.ensure_future(rollout.generate(requests))
        await asyncio.sleep(0)
        await rollout.generate([GenerationRequest([1], SamplingParams(4))])
        rollout.pause()
        rollout.abort({"4"})
        rollout.load_weights(distinct_weights(models[1]), 1)
        rollout.resume()
        return await pending

    results = asyncio.run(interrupted())
    assert any(set(result.versions) == {0, 1} for result in results), "the update came too late"
    gaps = {"an update in flight": _gap(models, requests, results)}
    turns = [replace(r, prompt_ids=[*r.prompt_ids, *x.token_ids, 5]) for r, x in zip(requests, results, strict=True)]
    gaps["a second turn"] = _gap(models, turns, _run(rollout, turns))
    held = []
    for keep_weights in (True, False, False):
        awake = torch.cuda.memory_allocated() - before
        rollout.sleep(keep_weights)
        held.append(torch.cuda.memory_allocated() - before)
        squatter = torch.full((awake // 4,), torch.nan, device=DEVICE)  # Where stale graphs would look.
        rollout.wake() if keep_weights else rollout.load_weights(distinct_weights(models[0]), 0)
        gaps["a wake" if keep_weights else "a reload"] = _gap(models, requests, _run(rollout, requests))
        del squatter
    assert held[2] <= held[1] < awake - 2**25, f"asleep it held {held} bytes, and awake {awake}"
    lines = ", ".join(f"{name} {gap:.2g}" for name, gap in gaps.items())
    return f"gaps after {lines}; sleep frees {(awake - held[2]) / 2**20:.0f} of {awake / 2**20:.0f} MiB"


def decoding_does_not_wait_for_the_gpu() -> str:
    rollout = _rollout(_model(SMALL))
    kinds = [SamplingParams(65, *how) for how in ((1.0,), (0.0,), (0.7, 20, 0.9), (0.7, -1, 0.9))]
    requests = [replace(r, params=kinds[r.seed % 4]) for r in _requests(4, 8, 50, kinds[0])]
    _run(rollout, requests)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _run(rollout, requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in seen if "called a synchronizing" in str(each.message)]
    reads = 2 * (1 + 64 // rollout.burst)  # Tokens and log-probs, after the prefill and each burst.
    assert len(waits) == reads, f"{len(waits)} waits, at {sorted(set(waits))}"
    return f"65 tokens under four kinds of sampling wait only to read results, every {rollout.burst} tokens"


def _seconds(work: Callable[[], object], prepare: Callable[[], object] = lambda: None, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def decoding_speed() -> str:
    """Ours starts from a sleep, as in training, so its time includes capturing the graphs."""
    rollout, new, lines = _rollout(model := _model(FULL)), 256, []

    def reload() -> None:
        rollout.sleep(keep_weights=False)
        rollout.load_weights(distinct_weights(model), 0)

    def generate(ids: torch.Tensor, count: int = new) -> None:
        # Not cuDNN's attention, which builds a plan for each new length.
        backends = torch.nn.attention.SDPBackend
        with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]):
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, max_new_tokens=count)

    for prompts, length in ((2, 256), (32, 256), (16, 2048)):
        requests = _requests(prompts, 8, length, SamplingParams(new))
        ids = torch.tensor([request.prompt_ids for request in requests], device=DEVICE)
        _gap([model], requests[:8], _run(rollout, requests)[:8])
        generate(ids, 2)
        ours = _seconds(lambda requests=requests: _run(rollout, requests), reload)
        theirs = _seconds(lambda ids=ids: generate(ids), repeats=1)
        tokens = len(requests) * new
        lines.append(f"{prompts} x 8 after {length} tokens: {tokens / ours:.0f} against {tokens / theirs:.0f}")
    return "tokens/s against transformers' generate, for " + "; ".join(lines)


CHECKS: dict[str, Callable[[], str]] = {
    check.__name__: check
    for check in (
        decoding_matches_transformers,
        decoding_after_updates_and_sleep,
        decoding_does_not_wait_for_the_gpu,
        decoding_speed,
    )
}
