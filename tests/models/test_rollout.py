"""The native rollout against transformers' plain forward pass."""

import asyncio
from concurrent.futures import Executor

import pytest
import torch

from hybridrl.config.sections.model import ModelConfig
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.rollout import GenerationRequest, SamplingParams
from hybridrl.rollout.native import NativeRollout
from tests.models.kinds import KINDS, picture
from tests.models.passes import processor_for


class ByHand(Executor):
    def __init__(self):
        self.steps = []

    def submit(self, step):
        self.steps.append(step)


def started(model, executor=None, **options):
    config, processor = ModelConfig(model.path, compute_dtype="float32"), processor_for(model.path)
    rollout = NativeRollout(config, RolloutConfig(**options), model.tokenizer, torch.device("cpu"), executor, processor)
    rollout.load_weights(distinct_weights(model.model), 0)
    return rollout


def requests_for(model):
    prompts = [prompt for prompt in model.prompts() for _ in range(3)]
    return prompts, [
        GenerationRequest(model.ids(text, images), SamplingParams(2 + seed * 3 % 7), seed, images=images)
        for seed, (text, images) in enumerate(prompts)
    ]


@torch.no_grad()
def check(model, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        assert result.log_probs == pytest.approx(model.forward(*prompt, result.token_ids)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(("kind", "tuned"), [*((kind, True) for kind in KINDS), ("idefics3", False)])
def test_log_probs_are_those_of_transformers_and_a_prompt_is_read_once(plain, kind, tuned, caplog):
    model, seen = plain(kind), []
    rollout, (prompts, requests) = started(model, use_tuned_decoder=tuned), requests_for(model)
    asyncio.run(rollout.generate(requests[:1]))  # The first image is also a trial.
    reader = next(rollout.model.base_model.children()) if model.sees else rollout.model.encoder
    reader.register_forward_hook(lambda *call: seen.append(len(call[2].last_hidden_state)))
    check(model, prompts, asyncio.run(rollout.generate(requests)))
    images = list(dict.fromkeys(image for _, own in prompts for image in own))
    once = model.inputs("<image>" * 3, images)["pixel_values"].squeeze(0) if model.sees else model.prompts()
    assert seen == [len(once)] or (kind in ("gemma4", "mistral3") and len(seen) == 1)  # Those towers join patches.
    assert "generates" not in caplog.text  # No slower route was taken.


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "flan_t5"])
def test_responses_that_start_late_or_lose_their_cache_go_on_rightly(plain, kind):
    model, executor = plain(kind), ByHand()
    rollout, (prompts, requests) = started(model, executor, max_num_seqs=7), requests_for(model)

    async def interrupted():
        pending, steps = asyncio.ensure_future(rollout.generate(requests)), 0
        await asyncio.sleep(0)
        while executor.steps:
            executor.steps.pop()()
            if (steps := steps + 1) % 4 == 0:
                rollout.load_weights([], steps)
        return await pending

    results = asyncio.run(interrupted())
    assert any(len(set(result.versions)) > 1 for result in results)
    check(model, prompts, results)


def test_a_drawn_placeholder_is_a_token_like_any_other(plain):
    model, executor = plain("qwen2_5_vl"), ByHand()
    rollout, prompt = started(model, executor), model.prompts()[0]
    token = model.model.config.image_token_id
    favour = 100 * torch.nn.functional.one_hot(torch.tensor(token), len(model.tokenizer))

    async def forced():
        request = GenerationRequest(model.ids(*prompt), SamplingParams(4), images=prompt[1])
        pending = asyncio.ensure_future(rollout.generate([request]))
        await asyncio.sleep(0)
        with rollout.model.lm_head.register_forward_hook(lambda *call: call[2] + favour):
            executor.steps.pop()()
        rollout.load_weights([], 1)  # The placeholder is now read again, with the prompt.
        while executor.steps:
            executor.steps.pop()()
        return (await pending)[0]

    result = asyncio.run(forced())
    assert result.token_ids[0] == token
    assert result.log_probs[1:] == pytest.approx(model.forward(*prompt, result.token_ids)[0][1:].tolist(), abs=1e-4)


def test_a_model_of_text_refuses_images(plain):
    with pytest.raises(ValueError, match="reads only text"):
        asyncio.run(started(plain("t5")).generate([GenerationRequest([5], SamplingParams(1), images=[picture(0)])]))
