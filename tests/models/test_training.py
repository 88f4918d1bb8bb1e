"""The engine against transformers' plain forward pass, one row at a time."""

import numpy as np
import pytest
import torch

from hybridrl import DataProto
from hybridrl.engine import MicroBatching
from hybridrl.errors import HybridRLError
from hybridrl.protocol.columns import Ragged
from hybridrl.single_controller import WorkerGroup
from tests.engine.ranks import Loss, Ranks
from tests.models.kinds import KINDS, VISION, picture
from tests.models.passes import build, gradient
from tests.oracle import relative_error

WIDTH = 6


@pytest.fixture(autouse=True)
def one_rank(inline_pool):
    WorkerGroup(inline_pool, Ranks)


def rows_of(model):
    """Two responses to each prompt. The first is the same for all, and holds an image placeholder."""
    random, odd = np.random.default_rng(0), getattr(model.model.config, "image_token_id", 9)
    responses = lambda: ([7, odd, odd, 8], random.integers(250, size=random.integers(1, WIDTH + 1)).tolist())  # noqa: E731
    return [(text, images, response) for text, images in model.prompts() for response in responses()]


def batch_of(model, rows):
    prompts = Ragged.from_rows([model.ids(*row[:2]) for row in rows], 300, dtype=torch.int64, pad_left=True)
    responses = Ragged.from_rows([row[2] for row in rows], WIDTH, dtype=torch.int64)
    tensors = {
        "prompts": prompts,
        "responses": responses,
        "attention_mask": Ragged.mask(prompts.starts, prompts.lengths + responses.lengths, 300 + WIDTH),
        "advantages": torch.linspace(-0.5, 1, len(rows))[:, None].repeat(1, WIDTH),
    }
    return DataProto.from_dict(tensors, {"images": [row[1] for row in rows]})


def padded(rows):
    return torch.stack([torch.nn.functional.pad(row, (0, WIDTH - len(row))) for row in rows])


def expected(model, rows, batch):
    model.model.zero_grad()
    log_probs = padded([model.forward(*row)[0] for row in rows])
    Loss("log_probs")({"log_probs": log_probs}, batch, {})[0].backward()
    return log_probs.detach(), {
        name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.model.named_parameters()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_log_probs_and_gradients_are_those_of_transformers(plain, kind):
    model = plain(kind)
    batch = batch_of(model, rows := rows_of(model))
    log_probs, wanted = expected(model, rows, batch)
    assert (log_probs[0] - log_probs[2]).abs().max() > 0.01  # The same response, after another image or prompt.
    torch.testing.assert_close(build(model.path).infer(batch)["log_probs"], log_probs, atol=1e-4, rtol=0)
    slow = dict(use_remove_padding=False, use_fused_kernels=False)
    for micro, options in ((None, {}), (MicroBatching(rows=3), dict(enable_gradient_checkpointing=True)), (None, slow)):
        assert relative_error(gradient(model.path, batch, micro, **options), wanted) < 1e-4


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["idefics3", "flan_t5"])
def test_one_rank_computes_in_bfloat16(plain, kind, recompute):
    model = plain(kind)
    batch = batch_of(model, rows := rows_of(model))
    actual = gradient(model.path, batch, compute_dtype="bfloat16", enable_gradient_checkpointing=recompute)
    assert 1e-4 < relative_error(actual, expected(model, rows, batch)[1]) < 0.2


@pytest.mark.parametrize(
    ("kind", "ulysses"),
    [("idefics3", 1), ("qwen2_5_vl", 1), ("qwen2_5_vl", 2), ("flan_t5", 1), ("qwen3_vl", 2), ("gemma4", 2)],
)
def test_a_rank_without_images_or_rows_keeps_in_step(plain, ray_pool, kind, ulysses):
    model = plain(kind)
    batch = batch_of(model, rows := rows_of(model))  # The second rank gets the last prompt, which has no image.
    ranks = WorkerGroup(ray_pool(2), Ranks)
    actual = ranks.run(gradient, model.path, batch, MicroBatching(rows=3), ulysses=ulysses)[0]
    assert relative_error(actual, expected(model, rows, batch)[1]) < 1e-4


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3", "flan_t5"])
def test_what_rows_have_in_common_is_read_once(plain, kind):
    model = plain(kind)
    engine, rows, seen = build(model.path), rows_of(model), []
    engine.infer(batch_of(model, rows))  # The first image is also a trial.
    reader = next(engine.model.base_model.children()) if model.sees else engine.model.encoder
    reader.register_forward_hook(lambda *call: seen.append(len(call[2].last_hidden_state)))
    engine.infer(batch_of(model, rows))
    text, images = "<image>" * 3, list(dict.fromkeys(image for _, own, _ in rows for image in own))
    once = model.inputs(text, images)["pixel_values"].squeeze(0) if model.sees else model.prompts()
    assert seen == [len(once)]


@pytest.mark.parametrize("kind", [*VISION, "flan_t5"])
def test_a_critic_reads_the_states_of_the_same_model(plain, kind):
    model = plain(kind)
    engine, rows = build(model.path, head="values"), rows_of(model)
    head = torch.nn.init.normal_(engine.model.score.weight).detach()[0]
    values = padded([model.forward(*row)[1].detach() @ head for row in rows])
    torch.testing.assert_close(engine.infer(batch_of(model, rows), ["values"])["values"], values, atol=1e-3, rtol=0)


def test_a_frozen_tower_leaves_the_other_gradients_as_they_are(plain):
    model = plain("idefics3")
    batch = batch_of(model, rows := rows_of(model))
    wanted = {name: g for name, g in expected(model, rows, batch)[1].items() if "text_model" in name or "head" in name}
    assert relative_error(gradient(model.path, batch, freeze=True), wanted) < 1e-4


def test_images_without_their_placeholders_are_refused(plain):
    model = plain("qwen2_5_vl")
    batch = batch_of(model, rows_of(model)[-1:])
    batch["images"] = [(picture(0),)]
    with pytest.raises(HybridRLError, match="lacks the 6 image tokens that its image 1 needs"):
        build(model.path).infer(batch)
