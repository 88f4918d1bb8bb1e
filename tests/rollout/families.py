"""The rollout contract for a hybrid, a model with sinks, and one that reads images."""

import copy
import functools
import tempfile
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.rollout import GenerationRequest, SamplingParams
from tests.families import save_family
from tests.models.kinds import VISION, Plain
from tests.models.passes import processor_for
from tests.rollout.contract import MAX_LENGTH, PADDED_VOCAB, RolloutContract, make_rollout, run
from tests.tiny import VOCAB, tiny_tokenizer


class FamilyContract(RolloutContract):
    kind: ClassVar[str]

    @classmethod
    @functools.cache
    def source(cls):
        """Its folder, which lasts as long as the process, the model, and with a tower its `Plain`."""
        folder = tempfile.TemporaryDirectory()
        sizes = {"vocab_size": PADDED_VOCAB, "max_position_embeddings": 2 * MAX_LENGTH} | cls.shape
        if cls.kind not in VISION:
            return folder, save_family(folder.name, cls.kind, **sizes), None
        plain = Plain(cls.kind, Path(folder.name), **sizes)
        return folder, plain.model, plain

    @classmethod
    def model(cls, seed):
        model, random = copy.deepcopy(cls.source()[1]), torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.05 * torch.randn(weight.shape, generator=random))
        return model

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        folder, _, plain = cls.source()
        tokenizer = copy.deepcopy(plain.tokenizer) if plain else tiny_tokenizer()
        # The placeholders count as padding, which is never drawn, so that the contract's vocabulary holds.
        tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__len__": lambda _: VOCAB})
        config = RolloutConfig(name=cls.backend, **({"timeout": 300} | cls.options))
        engine = make_rollout(
            cls.backend, folder.name, config, tokenizer, sleeps=True, processor=processor_for(folder.name)
        )
        yield engine
        engine.close()


class VisionContract(FamilyContract):
    @torch.no_grad()
    def test_it_reads_images_with_the_tower_of_each_update(self, engine):
        plain = self.source()[2]
        prompts = [prompt for prompt in plain.prompts() for _ in range(2)]
        requests = [GenerationRequest(plain.ids(*p), SamplingParams(5), i, images=p[1]) for i, p in enumerate(prompts)]
        for version in (0, 1):
            engine.load_weights(distinct_weights(model := self.model(version)), version)
            padding = torch.zeros(PADDED_VOCAB).index_fill_(0, torch.arange(VOCAB, PADDED_VOCAB), -torch.inf)
            model.lm_head.register_forward_hook(lambda _, __, logits, padding=padding: logits + padding)
            for prompt, result in zip(prompts, run(engine, requests), strict=True):
                expected = plain.forward(*prompt, result.token_ids, model)[0]
                # One prompt has an image to resize, which vLLM does with torchvision, and so a shade differently.
                tolerance = 0.05 if self.backend == "vllm" and len(prompt[1]) == 2 else 5e-4
                assert result.log_probs == pytest.approx(expected.tolist(), abs=tolerance)

    def test_it_never_generates_from_part_of_an_update(self, rollout):
        """Named again, to come last."""
        super().test_it_never_generates_from_part_of_an_update(rollout)


class _OnServer:
    options: ClassVar[dict] = {"kv_cache_mb": 32}


class VisionOnServer(_OnServer, VisionContract):
    kind = "qwen3_vl"


class SinksOnServer(_OnServer, FamilyContract):
    kind = "gpt_oss"
    shape: ClassVar[dict] = {"intermediate_size": 64}  # The CPU's kernels take experts in multiples of 32.


class HybridOnServer(_OnServer, VisionContract):
    kind = "qwen3_5"
