"""The Megatron engine in bfloat16 against Hugging Face in float32: Transformer Engine's kernels, ours, and offload."""

import importlib.util
import tempfile
from typing import Any

import torch
from gpu_checks.training import MODELS, SHAPE, VOCAB
from transformers import AutoConfig, AutoModelForCausalLM

from hybridrl import DataProto
from hybridrl.config.megatron import MegatronConfig
from hybridrl.config.model import ModelConfig, OptimConfig
from hybridrl.engine.base import ROUTING

PROMPT, RESPONSE = 45, 32
TOLERANCE = 0.08  # Several times bfloat16's precision of 0.004, for each of a few layers.


class Loss:
    outputs, columns = ("log_probs",), ()

    def __call__(self, outputs: dict[str, torch.Tensor], batch: Any, info: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        return -outputs["log_probs"].sum(), {}


def compare(family: str, kernels: str, device: torch.device) -> str:
    from hybridrl.engine.megatron import MegatronEngine

    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | MODELS[family]))
    ids = torch.randint(VOCAB, (4, PROMPT + RESPONSE))
    mask = torch.arange(PROMPT + RESPONSE) < PROMPT + torch.tensor([[RESPONSE], [7], [20], [1]])
    batch = DataProto.from_dict(
        {"prompts": ids[:, :PROMPT], "responses": ids[:, PROMPT:], "attention_mask": mask.long()}
    )
    with tempfile.TemporaryDirectory() as path:
        plain.save_pretrained(path)
        engine = MegatronEngine(
            ModelConfig(path=path, compute_dtype="bfloat16", enable_gradient_checkpointing=True),
            MegatronConfig(param_offload=True, override_transformer_config={"transformer_impl": kernels}),
            OptimConfig(optimizer="SGD", weight_decay=0.0, clip_grad=1e9),
            device,
        )
        engine.to("cpu")
        engine.save_state(f"{path}/state")()
        engine.load_state(f"{path}/state")
    before = plain.state_dict()
    assert all(torch.equal(tensor.cpu(), before[name]) for name, tensor in engine.named_weights()), "weights changed"
    engine.to(device)
    if "num_experts_per_tok" in MODELS[family]:
        batch[ROUTING] = engine.infer(batch, [ROUTING])[ROUTING]
    _, observed = engine.forward_backward(batch, Loss(), observe=["log_probs"])
    engine.optimizer_step(1.0)
    log_p = plain(ids).logits[:, PROMPT - 1 : -1].log_softmax(-1)
    expected = log_p.gather(2, ids[:, PROMPT:, None])[..., 0] * mask[:, PROMPT:]
    (-expected.sum()).backward()
    gap = ((observed["log_probs"] - expected).abs().sum() / mask[:, PROMPT:].sum()).item()
    after = dict(engine.named_weights())
    error, worst = max(
        (((p - after[name].cpu() - p.grad).norm() / p.grad.norm()).item(), name) for name, p in plain.named_parameters()
    )
    line = f"Megatron, {kernels} kernels, {family}: log-probs differ by {gap:.2g}, a gradient by {error:.1%} at most"
    assert gap < TOLERANCE and error < TOLERANCE, f"{line} ({worst})"
    return line


def check(device: torch.device) -> list[str]:
    if device.type != "cuda" or not importlib.util.find_spec("megatron"):
        return ["Megatron: skipped, because it needs CUDA and megatron-core"]
    lines = [compare(family, "local", device) for family in MODELS]
    if not importlib.util.find_spec("transformer_engine"):
        return [*lines, "Megatron, transformer_engine kernels: skipped, because Transformer Engine is not installed"]
    return lines + [compare(family, "transformer_engine", device) for family in MODELS]
