"""Runs in float16, against the same update in float32."""

import pytest

from hybridrl.trainer import PPOTrainer
from tests.oracle import relative_error
from tests.replay import PLAIN, assert_identical, keeping, log_probs, replay
from tests.runs import train

HALF = "rollout.dtype=float16", "model.compute_dtype=float16"


def scaled_likelihood(factor):
    class Loss:
        outputs, columns = ("log_probs",), ("response_mask",)

        def __call__(self, outputs, batch, info):
            return -factor * (outputs["log_probs"] * batch["response_mask"]).sum() / info["batch_num_tokens"], {}

    class Trainer(PPOTrainer):
        def __init__(self, config):
            super().__init__(config)
            self.actor_loss = Loss()

    return keeping(Trainer)


def check_half_precision(folder, path, factor, *settings, extend=lambda trainer: trainer):
    """A small factor would underflow without a scale, and a large one overflows under the first."""
    trainer = scaled_likelihood(factor)
    rate = f"actor.optim.lr={0.02 / factor}"
    run = train(folder, path, *PLAIN, *HALF, rate, *settings, trainer=extend(trainer))

    def loss(model, old, mini, samples):
        return -sum(log_probs(model, sample).sum() for sample in mini) / sum(len(sample.response) for sample in mini)

    assert run.series("actor/non_finite_updates") == [0, 0]
    assert relative_error(run.change(path), replay(path, trainer.steps, loss)) < 0.03


@pytest.mark.parametrize("factor", [1e-6, 1e3])
def test_no_gradient_underflows_and_no_update_is_lost_to_an_overflow(tmp_path, tiny, factor):
    check_half_precision(tmp_path, tiny(), factor)


@pytest.mark.parametrize("more", [("algorithm.adv_estimator=gae",), ("model.lora_rank=2", "actor.optim.lr=1")])
@pytest.mark.slow_after(1)
def test_it_resumes_bit_for_bit(tmp_path, tiny, more):
    whole = train(tmp_path / "whole", tiny(), *HALF, *more)
    train(tmp_path / "parts", tiny(), *HALF, *more, "trainer.total_training_steps=1")
    assert_identical(train(tmp_path / "parts", tiny(), *HALF, *more), whole)
    assert min(whole.series("actor/grad_norm")) > 0
