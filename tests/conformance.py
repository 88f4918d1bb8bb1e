"""Two real steps of a model, beside transformers on one unpadded sequence at a time."""

import asyncio
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from hybridrl import DataProto
from hybridrl.config.sections.model import FSDPConfig, OptimConfig, TrainedModelConfig
from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.fsdp.engine import FSDPEngine
from hybridrl.engine.hf.lora import load_peft
from hybridrl.engine.hf.parts import blocks, language_part
from hybridrl.planner.architecture import read_architecture
from hybridrl.rollout import GenerationRequest, SamplingParams
from hybridrl.rollout.native import NativeRollout
from hybridrl.rollout.native.runner import SharedPromptRunner
from tests.engine.ranks import Loss, own_rows, whole
from tests.families import reload
from tests.oracle import relative_error
from tests.tiny import VOCAB, tiny_tokenizer

_RANDOM = np.random.default_rng(0)
_SYSTEM = _RANDOM.integers(3, VOCAB, size=7).tolist()
# Two cross a window or a chunk of 40, the second in its response. The third is shorter than a convolution.
PROMPTS = [_SYSTEM + _RANDOM.integers(3, VOCAB, size=n).tolist() for n in (83, 29)] + [[5, 9]]
NEW_TOKENS = (9, 4)
TOLERANCE = 1e-3


def plain(model, prompt, response):
    logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits[:, :VOCAB].log_softmax(-1)[range(len(response)), response]


def batch_of(pairs):
    left, right = (max(len(pair[i]) for pair in pairs) for i in range(2))
    ids = torch.tensor([[-1] * (left - len(p)) + [*p, *r] + [-1] * (right - len(r)) for p, r in pairs])
    mask, ids = (ids >= 0).long(), ids.clamp(min=0)
    advantages = torch.linspace(-1.5, 2, len(pairs))[:, None] * mask[:, left:]
    columns = dict(prompts=ids[:, :left], responses=ids[:, left:], attention_mask=mask, advantages=advantages)
    return DataProto.from_dict(columns | {"response_mask": mask[:, left:]})


def plain_step(model, pairs, batch):
    """The log-probs as a batch has them. The model is left with the loss's gradient."""
    model.zero_grad()
    rows = torch.nn.utils.rnn.pad_sequence([plain(model, *pair) for pair in pairs], batch_first=True)
    Loss("log_probs")({"log_probs": rows}, batch, {})[0].backward()
    return rows.detach()


def engine_for(config, ulysses=1, **options):
    fsdp, optim = FSDPConfig(ulysses_sequence_parallel_size=ulysses), OptimConfig(optimizer="SGD", weight_decay=0.0)
    return FSDPEngine(config, fsdp, optim, torch.device("cpu"), vocab_size=VOCAB, **options)


def gradient_of(engine):
    return {name: whole(p.grad) for name, p in engine.model.named_parameters() if p.grad is not None}


def gradient_error(ours, model):
    """The largest, and whose it is."""
    theirs = {name.removeprefix("base_model.model."): p.grad for name, p in model.named_parameters()}
    # transformers unfreezes tables of sines as it loads them.
    sines = {f"{name}.weight" for name, module in model.named_modules() if "Sinusoidal" in type(module).__name__}
    theirs = {name: gradient for name, gradient in theirs.items() if gradient is not None and name not in sines}
    # Weight by weight, so that a small one cannot hide, such as a sink or a router. Some are 0 but for rounding.
    floor = 1e-3 * max(gradient.norm() for gradient in theirs.values())
    errors = {
        n: (ours.get(n, 0) - theirs.get(n, 0)).norm() / (theirs.get(n, ours.get(n)).norm() + floor)
        for n in ours | theirs
    }
    return max((float(error), name) for name, error in errors.items())


def _gap(ours, theirs):
    return float((torch.as_tensor(ours) - theirs.detach()).abs().max())


def _differing(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        # Building a model fills in the precision of its parts.
        pairs = {key: _differing(a.get(key), b.get(key)) for key in a | b if key != "dtype" or b.get(key)}
        return {key: pair for key, pair in pairs.items() if pair}
    return None if a == b else (a, b)


class Trial:
    """Making one is the start of a run. `model` is transformers' own, from `path`."""

    def __init__(self, path, model, lora, longest=128, **options):
        self.path, self.model, self.lora = Path(path), model, lora
        config = TrainedModelConfig(
            str(path), compute_dtype="float32", lora_rank=4 * lora, longest_sequence=longest, **options
        )
        self.config, self.engine = config, engine_for(config)
        self.rollout = NativeRollout(config, RolloutConfig(), tiny_tokenizer(), torch.device("cpu"))
        self.rollout.load_weights(self.engine.named_weights(), 0)

    def routes(self):
        runner = self.rollout.runner
        generation = "fast" if isinstance(runner, SharedPromptRunner) else "padded" if runner.pads else "by group"
        return "fast" if self.engine.module.packed and self.engine.module.chunked_head else "padded", generation

    def run(self, folder):
        assert read_architecture(self.config, "tokens").parameters == self.engine.model.num_parameters()
        for block in blocks(language_part(self.engine.model)):
            learns = any(weight.requires_grad for weight in block.parameters())
            assert learns or "Embeddings" in type(block).__name__, "A layer learns nothing."
        model = self._saved(folder / "0") if self.lora else self.model
        for step in (1, 2):
            before = {name: weight.clone() for name, weight in self.engine.named_weights()}
            self._step(model, step)
            model = self._saved(folder / str(step))
            after = dict(self.engine.named_weights())
            assert relative_error(after, before) > 1e-4, "The step changed nothing."
            self.rollout.load_weights(self.engine.named_weights(changed_only=True), step)
        self._step(model, 3)

    def generate(self, seed):
        requests = [
            GenerationRequest(prompt, SamplingParams(count), seed=100 * seed + count)
            for prompt in PROMPTS
            for count in NEW_TOKENS
        ]
        results = asyncio.run(self.rollout.generate(requests))
        pairs = [(request.prompt_ids, result.token_ids) for request, result in zip(requests, results, strict=True)]
        return pairs, results

    def _step(self, model, seed):
        pairs, results = self.generate(seed)
        expected = plain_step(model, pairs, batch := batch_of(pairs))
        gap = max(_gap(r.log_probs, row[: len(r.log_probs)]) for r, row in zip(results, expected, strict=True))
        assert gap < TOLERANCE, f"The rollout's log-probs are off by {gap:.2g} in step {seed}."
        _, seen = self.engine.forward_backward(batch, Loss("log_probs"), observe=["log_probs"])
        gap = _gap(seen["log_probs"], expected)
        assert gap < TOLERANCE, f"The trainer's log-probs are off by {gap:.2g} in step {seed}."
        error, name = gradient_error(gradient_of(self.engine), model)
        assert error < 10 * TOLERANCE, f"The gradient of {name} is off by {error:.2g} in step {seed}."
        self.engine.optimizer_step(0.2)

    def _saved(self, folder):
        """What transformers, or under LoRA PEFT, loads from the export. The next step is compared with that."""
        self.engine.save(str(folder))
        files = self.path, folder / "huggingface"
        given, saved = ({k: v.shape for f in x.glob("*.safetensors") for k, v in load_file(f).items()} for x in files)
        assert saved == given, f"The export's tensors differ in {sorted(set(saved.items()) ^ set(given.items()))[:3]}."
        given, saved = (json.loads((each / "config.json").read_text()) for each in files)
        assert not _differing(saved, given), f"The export's config differs in {_differing(saved, given)}."
        merged = reload(self.model, files[1])
        if not self.lora:
            return merged
        adapted = (
            load_peft()
            .PeftModel.from_pretrained(reload(self.model, self.path), folder / "lora_adapter", is_trainable=True)
            .eval()
        )
        with torch.no_grad():
            gap = _gap(*(plain(each, PROMPTS[1], PROMPTS[2]) for each in (merged, adapted)))
        assert gap < TOLERANCE, f"The merged export and the adapter differ by {gap:.2g}."
        return adapted


def on_ranks(path, pairs, ulysses, **options):
    """Run by every rank. Whether the engine took the fast path, and its gradient."""
    engine = engine_for(TrainedModelConfig(str(path), compute_dtype="float32", **options), ulysses)
    engine.forward_backward(own_rows(engine, batch_of(pairs)), Loss("log_probs"))
    return engine.module.packed and engine.module.chunked_head, gradient_of(engine)
