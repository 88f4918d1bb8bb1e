"""A run's own samples, trained on again by a plain loop over transformers' model, one response at a time."""

import copy
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from tests.oracle import relative_error
from tests.tiny import VOCAB

# So that an update is the gradient times `LR`.
LR = 0.02
PLAIN = f"actor.optim.lr={LR}", "actor.optim.weight_decay=0", "actor.optim.clip_grad=1e9"
ON_TWO = "trainer.launcher=ray", "trainer.n_gpus_per_node=2", "actor.ppo_micro_batch_size_per_gpu=2"


class Sample(NamedTuple):
    prompt: list
    response: list
    score: float
    uid: str
    source: str


def keeping(base):
    """Its `steps` has each step's samples."""

    class Keeping(base):
        steps = []  # noqa: RUF012

        def compute_advantages(self, batch):
            self.steps.append(samples_of(batch))
            return super().compute_advantages(batch)

    return Keeping


def samples_of(batch):
    return [
        Sample(
            batch["prompts"][i, -batch["prompt_length"][i] :].tolist(),
            batch["responses"][i, : batch["response_length"][i]].tolist(),
            batch["token_level_scores"][i].sum().item(),
            batch["uid"][i],
            batch["data_source"][i],
        )
        for i in range(len(batch))
    ]


def load(path):
    return AutoModelForCausalLM.from_pretrained(path)


def distributions(model, sample):
    logits = model(torch.tensor([sample.prompt + sample.response])).logits
    return logits[0, len(sample.prompt) - 1 : -1, :VOCAB].log_softmax(-1)


def log_probs(model, sample):
    return distributions(model, sample).gather(1, torch.tensor(sample.response)[:, None])[:, 0]


def group_of(sample, samples):
    return [other for other in samples if other.uid == sample.uid]


def replay(path, steps, loss, size=None, also=(), after_step=lambda model: None):
    """`loss(model, old model, mini-batch, the step's samples)` for each `size` samples. Returns the weights' change."""
    model, before = load(path), load(path).state_dict()
    optimizer = torch.optim.SGD([*model.parameters(), *also], LR)
    for samples in steps:
        old = copy.deepcopy(model).requires_grad_(False)
        for start in range(0, len(samples), size or len(samples)):
            optimizer.zero_grad()
            loss(model, old, samples[start : start + (size or len(samples))], samples).backward()
            optimizer.step()
        after_step(model)
    return {name: weight.detach() - before[name] for name, weight in model.named_parameters()}


def assert_same_change(run, path, expected):
    assert max(change.abs().max() for change in expected.values()) > 1e-5
    assert relative_error(run.change(path), expected) < 2e-3


def assert_identical(run, other):
    weights = other.weights()
    assert all(torch.equal(weight, weights[name]) for name, weight in run.weights().items())
