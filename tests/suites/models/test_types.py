"""Every causal and image-text type of transformers is right, or is refused at start-up with the reason."""

import re

import pytest
import torch

from hybridrl.errors import HybridRLError
from hybridrl.single_controller import WorkerGroup
from tests.conformance import PROMPTS, Trial, batch_of, gradient_error, on_ranks, plain, plain_step
from tests.engine.ranks import Ranks
from tests.families import TYPES, save_family

FAST = [
    "llama",
    "qwen3",
    "qwen3_moe",
    "mixtral",
    "phimoe",
    "phi3",
    "deepseek_v3",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_next",
    "kimi_linear",
    "nemotron_h",
    "granitemoehybrid",
    "falcon_h1",
    "lfm2",
    "lfm2_moe",
    "olmo_hybrid",
    "gemma3",
    "gemma4",
    "gemma4_text",
    "qwen3_vl",
    "qwen3_vl_moe",
    "mistral3",
    "gpt_oss",
    "llama4",
    "llama4_text",
]
INDEXED = ["deepseek_v32", "glm_moe_dsa", "qwen4"]
MAIN = [*FAST, *INDEXED, "deepseek_v4", "jamba"]


def cases(kinds):
    """Each in a group of its own, so that the processes share them."""
    marks = {kind: [pytest.mark.xdist_group(kind), *([] if kind in MAIN else [pytest.mark.slow])] for kind in kinds}
    return [pytest.param(kind, marks=marks[kind]) for kind in kinds if kind in TYPES]


@pytest.fixture
def one_rank(inline_pool):
    WorkerGroup(inline_pool, Ranks)


def without_figures(reason):
    return (
        re.sub(r" by [\d.e+-]+, where rounding.*| \(\w+Error: .*", "", reason.splitlines()[0])
        .rstrip(".")
        .replace("|", "/")
    )


@pytest.mark.parametrize("kind", cases(TYPES))
def test_two_steps_with_and_without_lora(kind, tmp_path, one_rank, record_property):
    try:
        model = save_family(path := tmp_path / "model", kind)
        assert plain(model, PROMPTS[0], PROMPTS[2]).isfinite().all()
    except Exception as error:
        assert kind not in MAIN
        record_property("row", (kind, []))
        pytest.skip(f"no tiny model of it runs in transformers: {str(error).strip()[:80]}")
    try:
        trial = Trial(path, model, lora=False)
    except HybridRLError as error:
        assert kind not in MAIN
        reason = without_figures(str(error).partition(": ")[2])
        record_property(
            "row", (kind, ["refused", "", "", reason] if "trained" in str(error) else ["", "refused", "", reason])
        )
        return
    trial.run(tmp_path / "whole")
    routes = trial.routes()
    assert routes == ("fast", "fast") or kind not in FAST
    assert routes == ("fast", "padded") or kind not in INDEXED
    adapted = Trial(path, model, lora=True)
    adapted.run(tmp_path / "lora")
    assert adapted.routes() == routes
    reasons = trial.engine.left_out.values()
    record_property("row", (kind, [*routes, "yes", "; ".join(map(without_figures, reasons))]))


@pytest.mark.parametrize("kind", cases(INDEXED))
def test_within_its_indexers_budget_a_model_also_generates_on_the_fast_path(kind, tmp_path, one_rank):
    text = {"indexer_budget" if kind == "qwen4" else "index_topk": 128}
    model = save_family(tmp_path / "model", kind, **({"text_config": text} if kind == "qwen4" else text))
    trial = Trial(tmp_path / "model", model, lora=False)
    trial.run(tmp_path)
    assert trial.routes() == ("fast", "fast")


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("kind", [kind for kind in (*FAST, *INDEXED) if kind in TYPES])
def test_two_workers_give_the_gradient_whether_they_split_rows_or_tokens(kind, tmp_path, ray_pool):
    model, random = save_family(tmp_path, kind), torch.Generator().manual_seed(0)
    pairs = [(p, torch.randint(3, 250, (n,), generator=random).tolist()) for p in PROMPTS for n in (9, 4)]
    plain_step(model, pairs, batch_of(pairs))
    ranks = WorkerGroup(ray_pool(2), Ranks)
    for options in (dict(ulysses=1), dict(ulysses=2, enable_gradient_checkpointing=True)):
        fast, gradient = ranks.run(on_ranks, tmp_path, pairs, **options)[0]
        assert fast and gradient_error(gradient, model)[0] < 1e-2
