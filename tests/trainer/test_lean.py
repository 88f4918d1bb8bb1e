"""Runs that hold less: frozen weights in bfloat16 or in 4 bits, trained ones in bfloat16, and Muon's one moment."""

from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hybridrl.checkpoint.export import choose_checkpoint, export_model
from hybridrl.config.sections.model import FSDPConfig, OptimConfig, TrainedModelConfig
from hybridrl.engine.device import local
from hybridrl.engine.fsdp.engine import FSDPEngine
from hybridrl.engine.hf.four_bits import load_bitsandbytes, quantize
from hybridrl.engine.optimizer import build_optimizer
from hybridrl.errors import ConfigError
from hybridrl.single_controller import WorkerGroup
from tests.conformance import PROMPTS, batch_of, plain
from tests.engine.ranks import Loss, Ranks, own_rows, weights
from tests.families import save_family
from tests.oracle import relative_error
from tests.runs import Recording, train
from tests.tiny import VOCAB

PAIRS = [(prompt, [7, 8, 9]) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=64)
    return str(folder)


@pytest.fixture
def bitsandbytes():
    if not find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    return load_bitsandbytes()


def stepped(path, optimizer="AdamW", model_dtype="fp32", **options):
    """On every rank: the bytes of its weights, and all weights before and after two steps."""
    torch.manual_seed(0)
    model = TrainedModelConfig(path, **{"compute_dtype": "float32"} | options)
    layout, optim = FSDPConfig(model_dtype=model_dtype), OptimConfig(optimizer=optimizer)
    engine = FSDPEngine(model, layout, optim, torch.device("cpu"), vocab_size=VOCAB)
    assert not engine.left_out
    before = weights(engine)
    for _ in range(2):
        engine.forward_backward(own_rows(engine, batch_of(PAIRS)), Loss())
        engine.optimizer_step(1e-3)
    change = {name: weight.float() - before[name] for name, weight in weights(engine).items()}
    return sum(local(weight).nbytes for weight in engine.model.parameters()), before, change


@pytest.fixture
def alone(inline_pool):
    WorkerGroup(inline_pool, Ranks)


def test_lora_holds_frozen_weights_in_the_compute_precision(moe, alone):
    exact, lean = (stepped(moe, lora_rank=2, compute_dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert lean[0] < 0.6 * exact[0]
    assert all(change.any() for name, change in lean[2].items() if "proj" in name)


def test_qlora_trains_on_the_base_that_bitsandbytes_restores(moe, alone, bitsandbytes):
    size, before, change = stepped(moe, lora_rank=2, load_in_4bit=True)
    assert size < 0.45 * stepped(moe, lora_rank=2)[0]
    for name, weight in AutoModelForCausalLM.from_pretrained(moe).state_dict().items():
        if "proj" in name:
            weight = bitsandbytes.functional.dequantize_4bit(
                *bitsandbytes.functional.quantize_4bit(weight.bfloat16().float(), quant_type="nf4")
            )
        torch.testing.assert_close(before[name], weight)
        assert change[name].any() == ("proj" in name)


def test_packed_weights_are_numbers_that_survive_a_copy_through_float32(bitsandbytes):
    torch.manual_seed(0)
    packed = quantize(torch.randn(512, 512) * (torch.arange(512)[:, None] > 0), torch.bfloat16)
    assert packed.isfinite().all() and not packed[packed.abs() < torch.finfo(torch.bfloat16).tiny].any()


@pytest.mark.parametrize("kind", ["kimi_linear", "nemotron_h"])
def test_muon_leaves_a_hybrids_other_tensors_to_adamw(tmp_path, alone, kind):
    save_family(tmp_path, kind)
    assert all(change.any() for name, change in stepped(str(tmp_path), "Muon")[2].items() if "A_log" in name)


@pytest.mark.parametrize("options", [dict(lora_rank=2, load_in_4bit=True), dict(lora_rank=2), dict(optimizer="Muon")])
def test_two_ranks_make_the_change_of_one(moe, ray_pool, options, request):
    if "load_in_4bit" in options:
        request.getfixturevalue("bitsandbytes")
    one, two = (WorkerGroup(ray_pool(n), Ranks).run(stepped, moe, **options)[0] for n in (1, 2))
    assert two[0] < 0.51 * one[0] and relative_error(two[1], one[1]) == 0
    assert relative_error(two[2], one[2]) < 0.05


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_qlora_run_exports_the_model_that_it_trained(moe, tmp_path, bitsandbytes, dtype):
    settings = "model.lora_rank=2", "model.load_in_4bit=true", f"model.compute_dtype={dtype}", "trainer.save_freq=1"
    run = train(tmp_path, moe, *settings, "actor.checkpoint.save_contents=[model,optimizer]", trainer=Recording)
    export_model(choose_checkpoint(str(run.path / "global_step_1")), tmp_path / "exported")
    model, batch, gaps = AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), Recording.seen, []
    for i, (asked, written) in enumerate(zip(batch["prompt_length"], batch["response_length"], strict=True)):
        expected = plain(model, batch["prompts"][i, -asked:].tolist(), batch["responses"][i, :written].tolist())
        gaps.append((expected - batch["rollout_log_probs"][i, :written]).abs().mean())
    assert torch.stack(gaps).mean() < (1e-4 if dtype == "float32" else 0.02)


def test_muon_moves_matrices_as_pytorchs_does_and_all_else_as_adamw():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((12, 5), (3, 5, 12), (7,), (6, 4))]
    theirs = [x.detach().clone().requires_grad_() for x in (ours[0], *ours[1], *ours[2:])]
    start = [x.detach().clone() for x in theirs]
    optimizers = [
        build_optimizer(ours, OptimConfig(optimizer="Muon", lr=0.1), ours[:2]),
        torch.optim.Muon(theirs[:4], 0.1, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], 0.1),
    ]
    for _ in range(3):
        for weight in ours:
            weight.grad = torch.randn_like(weight)
        for weight, gradient in zip(theirs, (ours[0].grad, *ours[1].grad, ours[2].grad, ours[3].grad), strict=True):
            weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    for i, (a, b, first) in enumerate(zip((ours[0], *ours[1], *ours[2:]), theirs, start, strict=True)):
        assert (a - b).norm() < (0.05 if i < 4 else 1e-5) * (b - first).norm()


def test_in_bfloat16_steps_below_the_last_bit_add_up():
    weight = torch.ones(20000, dtype=torch.bfloat16, requires_grad=True)
    optimizer = build_optimizer([weight], OptimConfig(lr=1e-4, weight_decay=0.0))
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.99, abs=3e-4)
    with pytest.raises(ConfigError, match="would lose updates"):
        build_optimizer([weight], OptimConfig(optimizer="SGD"))


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_a_run_with_bfloat16_weights_resumes_bit_for_bit(moe, tmp_path, optimizer):
    settings = "actor.fsdp_config.model_dtype=bf16", f"actor.optim.optimizer={optimizer}", "actor.optim.lr=1e-4"
    settings += "model.compute_dtype=bfloat16", "trainer.save_freq=1"
    whole = train(tmp_path / "whole", moe, *settings)
    resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.path}/global_step_1"
    assert relative_error(train(tmp_path / "resumed", moe, *settings, *resume).weights(), whole.weights()) == 0
    assert {weight.dtype for weight in whole.weights().values()} == {torch.bfloat16}
    start = {name: weight.bfloat16() for name, weight in load_file(f"{moe}/model.safetensors").items()}
    assert relative_error(whole.weights(), start) > 0
