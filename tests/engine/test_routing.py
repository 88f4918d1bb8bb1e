"""Routing replay on one rank, and the native rollout's record of its routing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hybridrl.config.sections.model import ModelConfig
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.engine.hf.routing import check_routing
from hybridrl.engine.packing import Row, pack_rows
from hybridrl.errors import ConfigError, HybridRLError
from hybridrl.rollout import GenerationRequest, SamplingParams
from hybridrl.rollout.native import NativeRollout
from hybridrl.rollout.native.model_cache import ModelCacheRunner
from tests.engine.moe_oracle import chosen_experts, random_routes, routed_outputs, with_routes
from tests.engine.ranks import Loss, build, step
from tests.oracle import plain_outputs, random_batch, relative_error
from tests.tiny import FAMILIES, VOCAB, tiny_tokenizer

BATCH = random_batch()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "mixtral"])
def test_a_replay_gives_the_gradient_at_the_given_experts(alone, moe, family, packed):
    model = AutoModelForCausalLM.from_pretrained(moe[family], attn_implementation="eager")
    routes = random_routes(model, BATCH)
    log_probs, entropy = routed_outputs(model, BATCH, routes)
    assert (log_probs - plain_outputs(model, BATCH)[0]).abs().max() > 0.01
    Loss()({"log_probs": log_probs, "entropy": entropy}, BATCH, {})[0].backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    engine = alone(build, moe[family], use_remove_padding=packed, enable_gradient_checkpointing=True)
    gradient, *_ = step(engine, with_routes(BATCH, routes))
    gates = [name for name in expected if name.endswith("mlp.gate.weight")]
    assert relative_error(gradient, expected) < 1e-4
    assert relative_error(*({name: each[name] for name in gates} for each in (gradient, expected))) < 1e-4


def test_recorded_experts_outlast_an_update(alone, moe):
    engine = alone(build, moe["qwen3_moe"])
    before = engine.infer(BATCH, ["log_probs", "routed_experts"])
    routed = with_routes(BATCH, before["routed_experts"])
    torch.testing.assert_close(engine.infer(routed)["log_probs"], before["log_probs"])
    step(engine, routed, lr=2.0)
    for batch, same in ((routed, True), (BATCH, False)):
        after = engine.infer(batch, ["routed_experts"])["routed_experts"]
        assert all(map(np.array_equal, after, before["routed_experts"])) == same


def test_a_prefix_is_shared_as_far_as_it_is_routed_alike():
    routes = np.tile(np.array([[0, 1], [2, 3]], np.int16), (6, 1, 1))
    reordered, swapped = routes[..., ::-1], np.concatenate([routes[:4], routes[4:, ::-1]])
    rows = [Row(np.arange(7), 6, np.arange(1), each) for each in (routes, reordered, swapped)]
    assert sorted(pack_rows(rows, True).tokens) == [0, 1, 2, 3, 4, 4, 5, 5]


def test_what_cannot_be_replayed_is_refused(alone, moe, tiny, tmp_path):
    fitting = [np.zeros((3, 2, 2), np.int16)] * len(BATCH)
    dense = alone(build, tiny("llama"))
    for batch, outputs in ((BATCH, ["routed_experts"]), (with_routes(BATCH, fitting), ["log_probs"])):
        with pytest.raises(HybridRLError, match="it has no experts"):
            dense.infer(batch, outputs)
    with pytest.raises(ConfigError, match="router_replay needs a mixture of experts"):
        check_routing(dense.model.config, "router_replay")
    engine = alone(build, moe["qwen3_moe"])
    check_routing(engine.model.config, "router_replay")
    for routes in (fitting[0] + 4, fitting[0][:, :1]):
        with pytest.raises(HybridRLError, match="2 layers that choose 2 of 4 experts"):
            engine.infer(with_routes(BATCH, [routes] * len(BATCH)))
    # This router takes its weights from scores that it has zeroed outside its own choice of groups.
    shape = FAMILIES["deepseek_v3"][1] | dict(vocab_size=VOCAB, n_group=2, topk_method="group_limited_greedy")
    AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v2", **shape)).save_pretrained(tmp_path)
    with pytest.raises(HybridRLError, match="outside the groups"):
        alone(build, tmp_path).infer(BATCH, ["routed_experts"])


def start(path, model, executor=None):
    config = ModelConfig(path=path, compute_dtype="float32")
    rollout = NativeRollout(config, RolloutConfig(max_num_seqs=4), tiny_tokenizer(), torch.device("cpu"), executor)
    rollout.load_weights(distinct_weights(model), 0)
    return rollout


@pytest.mark.parametrize(("family", "own_cache"), [("deepseek_v3", False), ("mixtral", False), ("qwen3_moe", True)])
def test_the_rollout_tells_the_experts_of_all_tokens_but_the_last(moe, family, own_cache):
    model = AutoModelForCausalLM.from_pretrained(moe[family])
    rollout = start(moe[family], model)
    if own_cache:
        rollout.model.set_attn_implementation("eager")
        rollout.runner = ModelCacheRunner(rollout.model)
    params = SamplingParams(max_new_tokens=9, stop_token_ids=tuple(range(2, 40)))
    prompts = [[1, 50, 51, 60], [1, 50, 70, 71, 72], [9]]
    requests = [GenerationRequest(prompts[i // 2], params, i, with_routing=i != 3) for i in range(6)]
    results = asyncio.run(rollout.generate(requests))
    assert results.pop(3).routed_experts is None and len({len(result.token_ids) for result in results}) > 1
    for request, result in zip(requests[:3] + requests[4:], results, strict=True):
        expected = chosen_experts(model, [*request.prompt_ids, *result.token_ids[:-1]])
        assert result.routed_experts.dtype == np.int16 and np.array_equal(np.sort(result.routed_experts), expected)


def test_tokens_keep_their_experts_when_the_weights_change_under_them(moe):
    old, new = (AutoModelForCausalLM.from_pretrained(moe["mixtral"]) for _ in range(2))
    new.model.layers[0].mlp.gate.weight.data.neg_()

    class ChangesAtTheFourthStep(ThreadPoolExecutor):
        steps = 0

        def submit(self, function):
            self.steps += 1
            if self.steps == 4:
                super().submit(rollout.load_weights, distinct_weights(new), 1)
            return super().submit(function)

    rollout = start(moe["mixtral"], old, ChangesAtTheFourthStep(1))
    request = GenerationRequest([1, 50, 51], SamplingParams(max_new_tokens=7), with_routing=True)
    [result] = asyncio.run(rollout.generate([request]))
    assert result.versions == [0] * 3 + [1] * 4
    before, after = (chosen_experts(model, [1, 50, 51, *result.token_ids[:-1]]) for model in (old, new))
    assert np.array_equal(np.sort(result.routed_experts), np.concatenate([before[:5], after[5:]]))


def test_the_rollout_refuses_to_tell_the_experts_of_a_dense_model(tiny):
    rollout = start(tiny("llama"), AutoModelForCausalLM.from_pretrained(tiny("llama")))
    with pytest.raises(HybridRLError, match="it has no experts"):
        asyncio.run(rollout.generate([GenerationRequest([1], SamplingParams(max_new_tokens=1), with_routing=True)]))
