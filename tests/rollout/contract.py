"""What every back end must do, with transformers as the oracle.

Subclass `RolloutContract` and set `backend`; `shape` overrides the tiny Llama's sizes, and `options` holds keys of the
rollout section. One engine serves the whole class, as the fixture `engine`. The fixture `rollout` is that engine with
the weights of `self.model(0)` at version 0.
"""

import asyncio
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest
import torch

from hybridrl.config.sections.model import ModelConfig
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.errors import HybridRLError
from hybridrl.rollout import GenerationRequest, SamplingParams
from hybridrl.rollout.backends import engine_adapter
from hybridrl.rollout.native import NativeRollout
from hybridrl.rollout.output import check_output
from hybridrl.rollout.server.rollout import ServerRollout
from tests.oracle import plain_log_probs
from tests.tiny import EOS, VOCAB, tiny_model, tiny_tokenizer

# Long enough for whole blocks of a prefix cache.
PROMPTS = [[1, *np.random.default_rng(n).integers(3, VOCAB, size=n).tolist()] for n in (2, 9, 150, 40)]
PADDED_VOCAB, MAX_LENGTH, LONG = 320, 1024, 700


def make_rollout(backend, path, config=None, tokenizer=None, **options):
    tokenizer, cpu = tokenizer or tiny_tokenizer(), torch.device("cpu")
    model, config = ModelConfig(path=path, compute_dtype="float32"), config or RolloutConfig(name=backend)
    if backend == "native":
        return NativeRollout(model, config, tokenizer, cpu, processor=options.get("processor"))
    options = {"max_length": MAX_LENGTH} | options
    return ServerRollout(engine_adapter(backend), model, config, tokenizer, cpu, **options)


def run(rollout, requests):
    results = asyncio.run(rollout.generate(requests))
    check_output("tested", requests, results, VOCAB)
    return results


def each_prompt(params, n=1):
    return [GenerationRequest(p, params, i, str(i)) for i, p in enumerate(p for p in PROMPTS for _ in range(n))]


def in_mid_flight(rollout, requests, interfere):
    """Calls `interfere` once a short request, sent after these, has come back."""

    async def main():
        pending = asyncio.ensure_future(rollout.generate(requests))
        await asyncio.sleep(0)
        await rollout.generate([GenerationRequest(PROMPTS[0], SamplingParams(4))])
        await asyncio.to_thread(interfere)
        return await pending

    return asyncio.run(main())


@torch.no_grad()
def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1, :VOCAB].argmax()))
    return tokens[len(prompt) :]


class RolloutContract:
    backend = "native"
    shape: ClassVar[dict] = {}
    options: ClassVar[dict] = {}

    @classmethod
    def model(cls, seed):
        """It has more rows than the tokenizer has tokens, as many real models do."""
        return tiny_model(seed=seed, vocab_size=PADDED_VOCAB, **cls.shape)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tiny):
        config = RolloutConfig(name=cls.backend, **({"timeout": 300} | cls.options))
        engine = make_rollout(cls.backend, tiny("llama", vocab_size=PADDED_VOCAB, **cls.shape), config, sleeps=True)
        yield engine
        engine.close()

    @pytest.fixture
    def rollout(self, engine):
        engine.resume()
        engine.load_weights(distinct_weights(self.model(0)), 0)
        return engine

    def assert_serves(self, rollout, seed, version):
        model = self.model(seed)
        for prompt, result in zip(PROMPTS, run(rollout, each_prompt(SamplingParams(6, temperature=0))), strict=True):
            assert result.token_ids == greedy(model, prompt, 6)
            assert result.log_probs == pytest.approx(plain_log_probs(model, prompt, result.token_ids), abs=5e-4)
            assert (result.versions, result.finish_reason) == ([version] * 6, "length")

    def test_it_matches_transformers_before_and_after_an_update_which_drops_cached_prefixes(self, rollout):
        self.assert_serves(rollout, 0, 0)
        rollout.load_weights(distinct_weights(self.model(1)), 1)
        self.assert_serves(rollout, 1, 1)

    def test_tokens_are_shown_as_they_come_and_are_those_of_a_request_that_is_not_watched(self, rollout):
        params, pieces = SamplingParams(40), []
        [plain] = run(rollout, [GenerationRequest(PROMPTS[1], params, 5)])
        [watched] = run(rollout, [GenerationRequest(PROMPTS[1], params, 5, on_tokens=pieces.append)])
        assert [token for piece in pieces for token in piece] == watched.token_ids == plain.token_ids
        assert len(pieces) > 3 and watched.log_probs == pytest.approx(plain.log_probs, abs=5e-4)
        long = GenerationRequest(PROMPTS[1], SamplingParams(LONG), 5, "long", on_tokens=pieces.append)
        [aborted] = in_mid_flight(rollout, [long], rollout.abort)
        assert aborted.finish_reason == "abort" and len(aborted.token_ids) < LONG

    @torch.no_grad()
    def test_the_likeliest_tokens_are_those_of_transformers(self, rollout):
        kinds = [(SamplingParams(9, 0.7), 3), (SamplingParams(9, 0), 25), (SamplingParams(5, 1.5, top_k=2), 4)]
        requests = [GenerationRequest(PROMPTS[1], params, 5, topk=k) for params, k in [*kinds, (SamplingParams(7), 0)]]
        *results, plain = run(rollout, requests)
        for (params, k), result in zip(kinds, results, strict=True):
            logits = self.model(0)(torch.tensor([PROMPTS[1] + result.token_ids])).logits[0, len(PROMPTS[1]) - 1 : -1]
            values, ids = (logits[:, :VOCAB] / (params.temperature or 1)).log_softmax(-1).topk(k)
            found = torch.tensor(result.likeliest)
            assert found[..., 0].tolist() == ids.tolist() and torch.allclose(found[..., 1], values, atol=5e-4)
        assert not plain.likeliest

    def test_it_matches_transformers_after_sleep_and_wake(self, rollout):
        rollout.sleep()
        rollout.wake()
        self.assert_serves(rollout, 0, 0)
        rollout.sleep(keep_weights=False)
        rollout.load_weights(distinct_weights(self.model(1)), 1)
        self.assert_serves(rollout, 1, 1)

    @pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, -1, 1.0), (0.7, 5, 1.0), (1.4, 0, 0.5)])
    def test_log_probs_come_after_temperature_and_before_the_cut(self, rollout, temperature, top_k, top_p):
        requests, model = each_prompt(SamplingParams(8, temperature, top_k, top_p), n=2), self.model(0)
        for request, result in zip(requests, run(rollout, requests), strict=True):
            expected = plain_log_probs(model, request.prompt_ids, result.token_ids, temperature)
            assert result.log_probs == pytest.approx(expected, abs=5e-4)
            with torch.no_grad():
                logits = model(torch.tensor([[*request.prompt_ids, *result.token_ids]])).logits[0, -9:-1, :VOCAB]
            p = (logits / temperature).softmax(-1)
            likelier = p > p[range(8), result.token_ids][:, None]
            assert (top_k <= 0 or likelier.sum(-1).max() < top_k) and (p * likelier).sum(-1).max() < top_p + 1e-4

    def test_a_seed_decides_the_sample(self, rollout):
        requests = each_prompt(SamplingParams(8), n=3)
        first = [result.token_ids for result in run(rollout, requests)]
        assert len(set(map(tuple, first))) == len(requests)
        assert [result.token_ids for result in run(rollout, requests[::-1])] == first[::-1]

    def test_only_the_requests_stop_tokens_end_it_and_they_are_part_of_it(self, rollout):
        model = self.model(0)
        with torch.no_grad():  # The model's own end token is now the likeliest first one.
            head = model.get_output_embeddings().weight
            head[EOS] = 2 * head[greedy(model, PROMPTS[1], 1)[0]]
        rollout.load_weights(distinct_weights(model), 1)
        tokens = greedy(model, PROMPTS[1], 5)
        assert tokens[0] == EOS
        requests = [GenerationRequest(PROMPTS[1], SamplingParams(5, 0, stop_token_ids=ids)) for ids in ((), (7, EOS))]
        results = [(result.token_ids, result.finish_reason) for result in run(rollout, requests)]
        assert results == [(tokens, "length"), ([EOS], "stop")]

    def test_a_stop_string_ends_the_response_at_the_token_that_completes_it(self, rollout):
        request, decode = GenerationRequest(PROMPTS[0], SamplingParams(60)), tiny_tokenizer().decode
        tokens = run(rollout, [request])[0].token_ids
        end = next(i for i in range(6, 60) if min(tokens[i - 2 : i]) > EOS and decode(tokens[i - 2 : i]).isascii())
        [result] = run(
            rollout, [replace(request, params=SamplingParams(60, stop=("never", decode(tokens[end - 2 : end]))))]
        )
        assert (result.token_ids, result.finish_reason) == (tokens[:end], "stop")

    def test_abort_gives_back_what_was_drawn(self, rollout):
        requests = each_prompt(SamplingParams(LONG))[:2]
        results = in_mid_flight(rollout, requests, lambda: (rollout.abort({"0", "unknown"}), rollout.abort()))
        for request, result in zip(requests, results, strict=True):
            assert result.finish_reason == "abort" and 0 < len(result.token_ids) < LONG
            expected = plain_log_probs(self.model(0), request.prompt_ids, result.token_ids)
            assert result.log_probs == pytest.approx(expected, abs=5e-4)

    def test_a_response_in_flight_goes_on_under_new_weights_and_each_token_names_its_own(self, rollout):
        weights = list(distinct_weights(self.model(1)))

        def update():
            rollout.pause()
            rollout.load_weights(weights, 1)
            rollout.resume()

        [result] = in_mid_flight(rollout, [GenerationRequest(PROMPTS[3], SamplingParams(LONG))], update)
        old = result.versions.count(0)
        assert 0 < old < LONG and result.versions == [0] * old + [1] * (LONG - old)
        before, after = (plain_log_probs(self.model(seed), PROMPTS[3], result.token_ids) for seed in (0, 1))
        assert result.log_probs == pytest.approx(before[:old] + after[old:], abs=1e-3)

    def test_it_never_generates_from_part_of_an_update(self, rollout):
        """It comes last, since a server need not outlive it."""
        rollout.sleep(keep_weights=False)
        most = [(n, w) for n, w in distinct_weights(self.model(1)) if not n.endswith("model.norm.weight")]
        with pytest.raises(HybridRLError):
            rollout.load_weights(most, 1)
        assert rollout.version is None
