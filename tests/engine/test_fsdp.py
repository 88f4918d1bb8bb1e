"""The engine's outputs and gradients against a plain padded forward and backward pass."""

import logging
import math

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from hybridrl import DataProto
from hybridrl.config.sections.model import FSDPConfig, ModelConfig, OptimConfig
from hybridrl.engine import MicroBatching, logprobs
from hybridrl.engine.fsdp import engine as fsdp
from hybridrl.engine.fsdp.engine import FSDPEngine
from hybridrl.engine.kernels import cpu_layers
from hybridrl.single_controller import Dispatch, Worker, WorkerGroup, register
from tests.oracle import plain_outputs, random_batch, relative_error
from tests.tiny import FAMILIES, VOCAB, tiny_model

TEMPERATURE = 0.7


class Loss:
    outputs = ("log_probs", "entropy")
    columns = ("advantages",)

    def __call__(self, outputs, batch, info):
        loss = (outputs["log_probs"].exp() + outputs["log_probs"] * batch["advantages"] + outputs["entropy"]).sum()
        return loss, {"loss": loss}


class Bare(Worker):
    def __init__(self, path, **options):
        super().__init__()
        self.init_process_group()
        model = ModelConfig(path=path, **{"compute_dtype": "float32"} | options)
        optim = OptimConfig(optimizer="SGD", weight_decay=0.0)
        self.engine = FSDPEngine(model, FSDPConfig(), optim, self.device, vocab_size=VOCAB, temperature=TEMPERATURE)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def infer(self, batch):
        return DataProto.from_dict(self.engine.infer(batch, ["log_probs", "entropy"], MicroBatching(rows=2)))

    @register(Dispatch.DP_COMPUTE_PROTO)
    def gradient(self, batch, micro=None, lr=0.0):
        metrics, _ = self.engine.forward_backward(batch, Loss(), micro)
        whole = lambda g: (g.full_tensor() if isinstance(g, DTensor) else g).clone()  # noqa: E731
        gradient = {name: whole(p.grad) for name, p in self.engine.model.named_parameters()}
        return gradient, metrics["loss"], self.engine.optimizer_step(lr)

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function):
        return function(self.engine)


def expected(family, batch, **overrides):
    model = tiny_model(family, **overrides)
    log_probs, entropy = plain_outputs(model, batch, TEMPERATURE)
    loss, _ = Loss()({"log_probs": log_probs, "entropy": entropy}, batch, {})
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}, loss.item()


def weights(engine):
    return {name: tensor.clone() for name, tensor in engine.named_weights()}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_plain_gradient(inline_pool, tiny, family, caplog):
    batch = random_batch()
    with caplog.at_level(logging.WARNING, "hybridrl"):
        group = WorkerGroup(inline_pool, Bare, tiny(family))
    gradient, loss = expected(family, batch)
    [(actual, actual_loss, _)] = group.gradient(batch)
    assert relative_error(actual, gradient) < 1e-4 and actual_loss == pytest.approx(loss, rel=1e-5)
    falls_back = family in ("bloom", "mamba")
    assert group.run(lambda e: (e.module.packed, e.module.chunked_head)) == [(not falls_back, True)]
    assert caplog.text.count("runs padded") == falls_back


@pytest.mark.parametrize(
    "options",
    [
        {"share_prefixes": False},
        {"use_remove_padding": False},
        {"use_fused_kernels": False},
        {"use_remove_padding": False, "use_fused_kernels": False},
        {"enable_gradient_checkpointing": True},
    ],
    ids=str,
)
def test_each_switch_keeps_the_gradient(inline_pool, tiny, options):
    batch = random_batch()
    [(actual, *_)] = WorkerGroup(inline_pool, Bare, tiny("gemma2"), **options).gradient(batch)
    assert relative_error(actual, expected("gemma2", batch)[0]) < 1e-4


@pytest.mark.parametrize(("tuned", "in_c"), [(True, True), (True, False), (False, False)])
def test_tuned_layers_keep_the_gradient(inline_pool, tiny, monkeypatch, tuned, in_c):
    if not in_c:  # As on an accelerator.
        monkeypatch.setattr(cpu_layers, "serves", lambda *_: False)
    batch, group = random_batch(width=60), WorkerGroup(inline_pool, Bare, tiny("qwen3"), use_tuned_layers=tuned)
    assert group.run(lambda e: "forward" in vars(e.model.model.layers[0].self_attn.q_norm)) == [tuned]
    assert relative_error(group.gradient(batch)[0][0], expected("qwen3", batch)[0]) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_the_layers_without_room_are_recomputed(inline_pool, tiny, monkeypatch, dtype):
    free = [0]
    monkeypatch.setattr(fsdp, "free_memory", lambda device: free[0])
    monkeypatch.setattr(logprobs, "KEPT", 0)
    monkeypatch.setattr(logprobs, "ACCELERATOR_CHUNK", 0)
    batch, group = random_batch(), WorkerGroup(inline_pool, Bare, tiny("llama"), compute_dtype=dtype)
    calls, gradients = [], {}
    for number, layer in enumerate(group.run(lambda e: e.model.model.layers)[0]):
        layer.mlp.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    for free[0] in (int(2e5 * 1.25**i) for i in range(14)):
        calls.clear()
        gradient = group.gradient(batch)[0][0]
        gradients[tuple(calls[2:])] = gradient
    assert list(gradients) == [(1, 0), (0,), ()]
    assert all(relative_error(each, gradient) == 0 for each in gradients.values())


def test_chunked_and_recomputed_logits_over_a_padded_vocabulary(inline_pool, tiny, monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_CHUNK", 100 * VOCAB)
    monkeypatch.setattr(logprobs, "KEPT", 20 * VOCAB)
    batch = random_batch()
    [(actual, *_)] = WorkerGroup(inline_pool, Bare, tiny("llama", vocab_size=320)).gradient(batch)
    assert relative_error(actual, expected("llama", batch, vocab_size=320)[0]) < 1e-4


def test_the_probe_catches_what_no_config_declares(inline_pool, tiny, monkeypatch, caplog):
    from transformers.models.llama.modeling_llama import LlamaMLP

    mlp, forward = LlamaMLP.forward, LlamaForCausalLM.forward

    def doubled(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits * 2
        return output

    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: mlp(self, x + 0.3 * x.cumsum(1)))
    monkeypatch.setattr(LlamaForCausalLM, "forward", doubled)
    group = WorkerGroup(inline_pool, Bare, tiny("llama"))
    assert group.run(lambda e: (e.module.packed, e.module.chunked_head)) == [(False, False)]
    assert caplog.text.count("outputs differ") == 2


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.ci
def test_workers_and_micro_batches_do_not_change_the_gradient(ray_pool, tiny, family, workers):
    group = WorkerGroup(ray_pool(workers), Bare, tiny(family), enable_gradient_checkpointing=family == "llama")
    seven = random_batch()
    for batch, micro in [
        *[(seven, MicroBatching(rows=rows)) for rows in (1, 2, 3, 5)],
        (seven, MicroBatching(tokens=50)),
        (seven, None),
        (seven[:1], None),  # The other ranks have nothing.
    ]:
        gradient, loss = expected(family, batch)
        for actual, actual_loss, norm in group.gradient(batch, micro):
            assert relative_error(actual, gradient) < 1e-4 and actual_loss == pytest.approx(loss, rel=1e-5)
            assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradient.values()).item(), rel=1e-4)
    inferred = group.infer(seven)
    for name, values in zip(Loss.outputs, plain_outputs(tiny_model(family), seven, TEMPERATURE), strict=True):
        torch.testing.assert_close(inferred[name], values, atol=1e-4, rtol=1e-4)


def test_a_clipped_step_is_saved_and_loaded_on_two_ranks(ray_pool, tiny, tmp_path):
    group, batch = WorkerGroup(ray_pool(2), Bare, tiny("llama")), random_batch()
    before = group.run(weights)[0]
    group.run(lambda engine: engine.save(str(tmp_path / "before")))
    group.infer(batch)
    gradient, _, norm = group.gradient(batch, lr=0.5)[0]
    assert norm > 1
    group.run(lambda engine: engine.save(str(tmp_path)))
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    step = {name: before[name] - p.detach() for name, p in saved.named_parameters()}
    assert relative_error(step, {name: 0.5 * g / norm for name, g in gradient.items()}) < 1e-4
    torch.testing.assert_close(group.infer(batch)["log_probs"], plain_outputs(saved, batch, TEMPERATURE)[0])
    group.run(lambda engine: engine.load(str(tmp_path / "before")))
    assert relative_error(group.run(weights)[1], before) == 0


def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(ray_pool, tiny):
    group, batch = WorkerGroup(ray_pool(2), Bare, tiny("llama")), random_batch()
    before = group.run(weights)[0]
    poisoned = random_batch()
    poisoned.batch["advantages"][0, 0] = math.inf
    assert not any(math.isfinite(norm) for *_, norm in group.gradient(poisoned, lr=1.0))
    assert relative_error(group.run(weights)[0], before) == 0
    assert relative_error(group.gradient(batch)[0][0], expected("llama", batch)[0]) < 1e-4


@pytest.mark.parametrize("workers", [1, 2])
def test_bfloat16_computes_over_float32_weights(ray_pool, tiny, workers):
    group, batch = WorkerGroup(ray_pool(workers), Bare, tiny("llama"), compute_dtype="bfloat16"), random_batch()
    assert group.run(lambda e: (e.module.packed, e.module.chunked_head))[0] == (True, True)
    assert 1e-4 < relative_error(group.gradient(batch)[0][0], expected("llama", batch)[0]) < 0.1
    assert {tensor.dtype for tensor in group.run(weights)[0].values()} == {torch.float32}


def test_a_stray_sliding_window_in_the_config_is_ignored_as_the_model_does(inline_pool, tiny):
    batch = random_batch()
    [(actual, *_)] = WorkerGroup(inline_pool, Bare, tiny("llama", sliding_window=20)).gradient(batch)
    assert relative_error(actual, expected("llama", batch, sliding_window=20)[0]) < 1e-4
