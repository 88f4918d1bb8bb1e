"""Trying each shortcut against the model's plain forward pass, at start-up."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch

from hybridrl.config.model import ModelConfig
from hybridrl.engine import attention, kernels, layers
from hybridrl.engine.cpu_softmax import CSoftmax
from hybridrl.engine.logprobs import LogitMap, Softmax, has_softmax_kernel, token_log_probs
from hybridrl.engine.packing import Row
from hybridrl.engine.routing import Choice
from hybridrl.engine.token_model import TokenModel


def choose_route(
    module: TokenModel, config: ModelConfig, device: torch.device, dtype: torch.dtype, reset: Callable[[], None]
) -> dict[str, str]:
    """Turn on each shortcut that is asked for and gives the plain forward's result. Returns why the others are off."""
    rows = probe_rows(module.logit_map.vocab_size)

    @torch.no_grad()
    def run(rows: list[Row] = rows) -> torch.Tensor:
        try:
            if module.head == "tokens":
                return module(rows, 8, ["log_probs"])["log_probs"] * min(1.0, module.logit_map.temperature)
            if module.is_encoder:
                return module(rows, 8, ["values"])["values"]
            # A new value head is 0 whatever the states are, so compare the states.
            states = module(rows, 8, ["readout"])["readout"].states.float()
            return states / states.square().mean().sqrt()
        finally:
            reset()

    def attempt(switch_on: Callable[[], object], switch_off: Callable[[], object]) -> str | None:
        try:
            switch_on()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # As on a node without a compiler.
            switch_off()
            run()  # The others make this pass, and wait for us in it.
            return _failure(error)
        if reason := disagreement(run, plain, dtype):
            switch_off()
        return reason

    def attempt_patch(patch: Callable[[Any], Callable[[], None]]) -> str | None:
        undo: list[Callable[[], None]] = []
        return attempt(lambda: undo.append(patch(module.model)), lambda: undo and undo.pop()())

    def use_own_softmax() -> None:
        on_cpu = device.type == "cpu"
        module.softmax = CSoftmax if on_cpu else import_module("hybridrl.engine.triton_softmax").TritonSoftmax
        check_gradient(module.softmax, device, dtype)

    def replayed(experts: torch.Tensor) -> Choice:
        with module.routers.recording() as choice:
            run([replace(rows[0], routes=experts.numpy())])
        return choice()

    chunked, packed = config.use_fused_kernels and module.head == "tokens", config.use_remove_padding
    flash = config.attention if kernels.is_flash(config.attention) else None
    packed &= not (module.is_encoder or module.is_seq2seq)
    plain = run() if chunked or packed or flash or config.use_liger else torch.empty(0)
    reasons: dict[str, str | None] = {}
    if chunked:
        reasons["use_fused_kernels"] = attempt(
            lambda: setattr(module, "chunked_head", True), lambda: setattr(module, "chunked_head", False)
        )
    if module.chunked_head and has_softmax_kernel(device.type, dtype.itemsize, module.logit_map.softcap):
        reasons["softmax"] = attempt(use_own_softmax, lambda: setattr(module, "softmax", Softmax))
    if packed:
        reasons["use_remove_padding"] = attention.obstacle(module.model) or attempt(
            lambda: module.set_attention(packed=True), lambda: module.set_attention(packed=False)
        )
    if flash:
        reasons["attn_implementation"] = kernels.obstacle(flash, device, dtype) or attempt(
            lambda: module.set_attention(module.packed, flash), lambda: module.set_attention(module.packed)
        )
    if config.use_tuned_layers and module.packed and layers.is_tunable(module.model.config):
        reasons["use_tuned_layers"] = attempt_patch(lambda model: layers.tune_layers(model, device, dtype))
    if config.use_liger:
        reasons["use_liger"] = kernels.obstacle(kernels.LIGER, device, dtype) or attempt_patch(kernels.apply_liger)
    if not module.routers.obstacle:
        module.routers.probe(replayed, len(rows[0].inputs))
        module.routers.replay(None)
    return {key: reason for key, reason in reasons.items() if reason}


@torch.enable_grad()
def check_gradient(softmax: type[Softmax], device: torch.device, dtype: torch.dtype) -> None:
    """The model's outputs cannot show a fault in this kernel's backward pass."""
    generator = torch.Generator().manual_seed(0)
    states, weight = (torch.randn(n, 16, generator=generator).to(device, dtype).requires_grad_() for n in (32, 5008))
    sources, targets, gradients = np.arange(64) // 2, np.arange(64) * 79, []
    for kind in (softmax, Softmax):
        outputs = token_log_probs(states, weight, None, sources, targets, LogitMap(5008, 0.7), ["entropy"], kind)
        gradients.append(torch.autograd.grad((outputs["log_probs"] + outputs["entropy"]).sum(), weight)[0].float())
    if not (error := ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()) < 0.02:
        raise ValueError(f"its gradient differs by {error:.2g}")


def probe_rows(vocab_size: int, response: int = 8) -> list[Row]:
    """Two prompts with two responses each: enough to show a leak between siblings, or a wrong position."""
    random = np.random.default_rng(0)
    prompts = [random.integers(vocab_size, size=length) for length in (7, 4)]
    return [
        Row(np.concatenate([prompt, random.integers(vocab_size, size=response)]), len(prompt), np.arange(response))
        for prompt in prompts
        for _ in range(2)
    ]


def disagreement(run: Callable[[], torch.Tensor], plain: torch.Tensor, dtype: torch.dtype) -> str | None:
    """How a shortcut fails to give the plain outputs, if it does."""
    try:
        gap = (run() - plain).abs().mean().item()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a model does with inputs that it was not written for.
        return _failure(error)
    return None if gap <= (1e-3 if dtype == torch.float32 else 0.15) else f"its outputs differ by {gap:.2g}"


def _failure(error: Exception) -> str:
    return f"it fails ({type(error).__name__}: {error})"
