"""FlashAttention and Liger against PyTorch's kernels: the same log-probs and gradient, over shared prefixes."""

import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hybridrl import DataProto
from hybridrl.config.model import FSDPConfig, ModelConfig, OptimConfig
from hybridrl.engine import kernels
from hybridrl.engine.fsdp import FSDPEngine

VOCAB, PROMPT, RESPONSE = 512, 96, 64
SHAPE = dict(vocab_size=VOCAB, hidden_size=256, intermediate_size=512, num_hidden_layers=2, initializer_range=0.05)
SHAPE |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64)
MODELS: dict[str, dict[str, Any]] = {"qwen3": {}, "gemma2": {"sliding_window": 40}}  # Gemma 2 also has a soft cap.
SETTINGS: dict[str, dict[str, Any]] = {
    "flash_attention_2": {"attn_implementation": "flash_attention_2"},
    "flash_attention_3": {"attn_implementation": "flash_attention_3"},
    kernels.LIGER: {"use_liger": True},
}
TOLERANCE = 0.05  # Two routes in bfloat16 differ by a few times its precision of 0.004.


class Loss:
    outputs, columns = ("log_probs",), ()

    def __call__(self, outputs: dict[str, torch.Tensor], batch: Any, info: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        return -outputs["log_probs"].mean(), {}


def _run(path: str, device: torch.device, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = {
        "prompts": torch.randint(VOCAB, (2, PROMPT), generator=generator).repeat_interleave(4, 0),
        "responses": torch.randint(VOCAB, (8, RESPONSE), generator=generator),
        "attention_mask": torch.ones(8, PROMPT + RESPONSE, dtype=torch.int64),
    }
    model = ModelConfig(path=path, compute_dtype="bfloat16", enable_gradient_checkpointing=True, **options)
    engine = FSDPEngine(model, FSDPConfig(), OptimConfig(), device)
    assert not engine.left_out, f"the start-up probe refused {engine.left_out}"
    _, observed = engine.forward_backward(DataProto.from_dict(tokens), Loss(), observe=["log_probs"])
    return observed["log_probs"], torch.cat([p.grad.full_tensor().flatten() for p in engine.model.parameters()])


def check(device: torch.device) -> list[str]:
    obstacles = {kernel: kernels.obstacle(kernel, device, torch.bfloat16) for kernel in SETTINGS}
    lines = [f"{kernel}: skipped, because {reason}" for kernel, reason in obstacles.items() if reason]
    usable = [kernel for kernel, reason in obstacles.items() if not reason]
    for family, shape in MODELS.items() if usable else ():
        with tempfile.TemporaryDirectory() as path:
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **shape)).save_pretrained(path)
            log_probs, gradient = _run(path, device)
            for kernel in usable:
                own_log_probs, own_gradient = _run(path, device, **SETTINGS[kernel])
                gap = (own_log_probs - log_probs).abs().mean().item()
                error = ((own_gradient - gradient).norm() / gradient.norm()).item()
                lines.append(f"{kernel} on {family}: log-probs differ by {gap:.2g}, the gradient by {error:.2%}")
                assert gap < TOLERANCE and error < TOLERANCE, lines[-1]
    return lines
