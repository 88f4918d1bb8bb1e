"""A training engine's outputs and gradients against those of padded transformers in float32."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hybridrl.config.sections.megatron import MegatronConfig
from hybridrl.config.sections.model import FSDPConfig, ModelConfig, OptimConfig
from hybridrl.engine import Engine, logprobs
from hybridrl.engine.device import resolve_dtype
from hybridrl.engine.fsdp.engine import FSDPEngine
from hybridrl.engine.fsdp.probe import own_softmax
from hybridrl.engine.hf import optional_kernels as packages
from hybridrl.engine.passes import from_all_ranks
from hybridrl.offline.check.findings import CheckResults, contained, judged, skipped
from hybridrl.offline.check.machine import Machine
from hybridrl.offline.check.models import FAMILIES, MEGATRON_FAMILIES, make_batch, make_model
from hybridrl.protocol import DataProto
from hybridrl.workers.base import engine_class

# For log-probs and for gradients. In bfloat16 the limit is three times transformers' own error, if that is more.
_LIMITS = {"float32": (1e-4, 1e-3), "bfloat16": (0.01, 0.02)}
_STEP = OptimConfig(optimizer="SGD", weight_decay=0.0, clip_grad=1e30)  # At a rate of 1, it subtracts the gradient.


class _Loss:
    outputs, columns = ("log_probs", "entropy"), ("advantages",)

    def __call__(
        self, outputs: dict[str, torch.Tensor], batch: Mapping[str, torch.Tensor], info: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        return ((outputs["log_probs"] + outputs["entropy"]) * batch["advantages"]).sum(), {}


def _plain_outputs(model: Any, batch: DataProto) -> dict[str, torch.Tensor]:
    prompts, responses = (batch[name].to(model.device) for name in ("prompts", "responses"))
    log_p = model(torch.cat([prompts, responses], 1)).logits[:, prompts.shape[1] - 1 : -1].float().log_softmax(-1)
    return {"log_probs": log_p.gather(2, responses[..., None])[..., 0], "entropy": -(log_p.exp() * log_p).sum(-1)}


def _plain(model: Any, trained: list[DataProto], read: list[DataProto]) -> tuple[list[Any], dict[str, torch.Tensor]]:
    for batch in trained:
        _Loss()(_plain_outputs(model, batch), {"advantages": batch["advantages"].to(model.device)}, {})[0].backward()
    with torch.no_grad():
        log_probs = [_plain_outputs(model, batch)["log_probs"].cpu() for batch in (*trained, *read)]
    return log_probs, {name: weight.grad.float() for name, weight in model.named_parameters()}


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def compare(
    label: str, family: str, dtype: str, build: Callable[[ModelConfig], Engine], device: torch.device
) -> CheckResults:
    """Collective."""
    # The second tree has too many leaves for FlashAttention. Without gradients, PyTorch's masked kernel takes a
    # shortcut for a query that is alone in its block.
    trained = [make_batch(3, 4, 100, 50, shared=30), make_batch(1, 24, 200, 8)]
    read = [make_batch(1, 1, 20, length - 19) for length in (32, 33, 64, 65, 129, 513)]
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(family, Path(folder)).to(device)
        engine = build(ModelConfig(folder, compute_dtype=dtype))
    rounded = copy.deepcopy(model).bfloat16()
    log_probs, gradients = _plain(model, trained, read)
    limit, limits = _LIMITS[dtype][0], dict.fromkeys(gradients, _LIMITS[dtype][1])
    if dtype == "bfloat16":
        noisy, noisy_gradients = _plain(rounded, trained, read)
        limit = max(limit, *(3 * (a - b).abs().mean().item() for a, b in zip(noisy, log_probs, strict=True)))
        noise = {name: _error(noisy_gradients[name], gradient) for name, gradient in gradients.items()}
        # The noise of a weight with one number for each head may be small by chance, so those share the largest.
        few = [name for name, gradient in gradients.items() if gradient.numel() <= 16]
        noise |= dict.fromkeys(few, max((noise[name] for name in few), default=0))
        limits = {name: max(floor, 3 * noise[name]) for name, floor in limits.items()}

    shards, gaps = 1 + max(from_all_ranks(engine.data_rank)), [0.0]
    for number, (batch, expected) in enumerate(zip((*trained, *read), log_probs, strict=True)):
        rows = np.arange(engine.data_rank, len(batch), shards)
        results = [engine.infer(batch.select_idxs(rows))]
        if number < len(trained):
            results.append(engine.forward_backward(batch.select_idxs(rows), _Loss(), observe=["log_probs"])[1])
        if engine.reports and len(rows):
            gaps += [(result["log_probs"] - expected[rows]).abs().mean().item() for result in results]
    engine.optimizer_step(1.0)
    before = dict(model.named_parameters())
    errors = {
        name: _error(before[name] - after, gradients[name]) for name, after in engine.named_weights() if name in before
    }
    gap, worst = np.max(gaps), max(limits, key=lambda name: np.nan_to_num(errors[name], nan=np.inf) / limits[name])
    text = f"{family}, {label}: log-probs differ by {gap:.1g} (limit {limit:.1g}), gradients by {errors[worst]:.1g}"
    text += f" (limit {limits[worst]:.1g}{'' if errors[worst] <= limits[worst] else f', in {worst}'})"
    left_out = engine.left_out if isinstance(engine, FSDPEngine) else {}
    text += f"\nroute: {', '.join(engine.route())}" if isinstance(engine, FSDPEngine) else ""
    text += "".join(f"\nA run would go without {key}, because {reason}." for key, reason in left_out.items())
    yield judged(gap <= limit and errors[worst] <= limits[worst] and not left_out, text)


def _fsdp(
    device: torch.device, label: str, family: str, dtype: str, layout: FSDPConfig, **options: Any
) -> CheckResults:
    def build(model: ModelConfig) -> Engine:
        return FSDPEngine(ModelConfig(model.path, compute_dtype=dtype, **options), layout, _STEP, device)

    return contained(partial(compare, label, family, dtype, build, device), f"{family}, {label}")


def _usual_dtype(device: torch.device) -> str:
    return str(resolve_dtype("auto", device)).removeprefix("torch.")


def _output_layer(device: torch.device) -> CheckResults:
    """At a real vocabulary's size, which takes several blocks. Most targets are likely ones, as in training."""
    dtype, tokens = resolve_dtype("auto", device), 200 if device.type == "cpu" else 2000
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 64).to(device, dtype).requires_grad_() for rows in (tokens, 151936)]
    log_p = ((inputs[0].float() @ inputs[1].float().T)[:, :151665] / 2).log_softmax(-1)
    targets = log_p.argmax(1)
    targets[::5] = 7
    plain = {"log_probs": log_p.gather(1, targets[:, None])[:, 0], "entropy": -(log_p.exp() * log_p).sum(-1)}
    kind = own_softmax(device) if logprobs.has_softmax_kernel(device.type, dtype.itemsize, None) else logprobs.Softmax
    places = np.arange(tokens), targets.cpu().numpy(), logprobs.LogitMap(151665, 2.0)
    ours = logprobs.token_log_probs(inputs[0], inputs[1], None, *places, list(plain), kind)
    pull = torch.randn(2, tokens).to(device)
    results = []
    for outputs in (torch.stack([each[name] for name in plain]) for each in (ours, plain)):
        results.append([outputs, *torch.autograd.grad((outputs * pull).sum(), inputs)])
    error = np.max([_error(*pair) for pair in zip(*results, strict=True)])
    limit = 1e-4 if dtype == torch.float32 else 0.1  # Logits of up to 40 are rounded to a quarter.
    yield judged(error <= limit, f"the output layer over 151,665 tokens differs by {error:.1g} (limit {limit:.1g})")


def _kernels(device: torch.device) -> CheckResults:
    usual, layout = _usual_dtype(device), FSDPConfig()
    for family in FAMILIES:
        for dtype in dict.fromkeys([usual, "float32"]):
            yield from _fsdp(device, "as a run would" if dtype == usual else "in float32", family, dtype, layout)
    routes: dict[str, dict[str, Any]] = {
        "recomputing": {"enable_gradient_checkpointing": True},
        "without shortcuts": {"use_remove_padding": False, "use_fused_kernels": False},
        "flash_attention_2": {"attn_implementation": "flash_attention_2"},
        "flash_attention_3": {"attn_implementation": "flash_attention_3"},
        packages.LIGER: {"use_liger": True},
    }
    for label, options in routes.items():
        is_package = label == packages.LIGER or packages.is_flash(label)
        if is_package and (reason := packages.unsupported_reason(label, device, resolve_dtype(usual, device))):
            yield skipped(f"{label}: {reason}")
        else:
            yield from _fsdp(device, label, "qwen3", usual, layout, **options)
    yield from contained(partial(_output_layer, device), "the output layer")


def kernels(machine: Machine) -> CheckResults:
    return machine.on_workers(_kernels)


def _sharded(device: torch.device) -> CheckResults:
    ranks, dtype = dist.get_world_size(), _usual_dtype(device)
    yield from _fsdp(device, f"on {ranks} ranks", "qwen3_moe", dtype, FSDPConfig())
    if ranks % 2 == 0:
        layout = FSDPConfig(fsdp_size=2, ulysses_sequence_parallel_size=2)
        yield from _fsdp(device, f"on {ranks} ranks in pairs, with Ulysses", "qwen3", dtype, layout)


def sharding(machine: Machine) -> CheckResults:
    if sum(machine.shape) == 1:
        yield skipped("it takes two devices")
    else:
        yield from machine.on_workers(_sharded, everywhere=True)


def megatron_kernels(device: torch.device) -> CheckResults:
    dtype = _usual_dtype(device)

    def build(implementation: str, model: ModelConfig) -> Engine:
        layout = MegatronConfig(param_offload=True, override_transformer_config={"transformer_impl": implementation})
        engine: Engine = engine_class("megatron")(model, layout, _STEP, device)
        engine.to("cpu")
        engine.to(device)
        return engine

    for implementation in ("local", "transformer_engine"):
        if implementation != "local" and not find_spec(implementation):
            yield skipped("Transformer Engine is not installed")
            continue
        for family in MEGATRON_FAMILIES:
            label = f"{implementation} kernels"
            check = partial(compare, label, family, dtype, partial(build, implementation), device)
            yield from contained(check, f"{family}, {label}")
