"""The recipes that show the building blocks: against their papers' formulas, on two workers, and resumed."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hybridrl.config import ConfigError, load_config
from tests.oracle import relative_error
from tests.recipe.conftest import RECIPES
from tests.replay import ON_TWO, PLAIN, assert_identical, assert_same_change, group_of, keeping, load, log_probs, replay
from tests.runs import Run, on_pool, overrides

CLASSES = {"flowrl": "FlowRL", "gvpo": "GVPO", "self_correct": "SelfCorrect"}
SMALL = {
    "flowrl": ["flowrl.beta=0.5"],
    "gvpo": ["gvpo.beta=2"],
    "self_correct": ["data.max_prompt_length=256", "self_correct.alpha=0.5", "actor.kl_loss_coef=0.3"],
}


@pytest.fixture
def go(tmp_path, tiny, execute):
    """Two steps of 4 prompts with 3 samples each, in mini-batches of 6."""

    def go(name, folder, *settings, extend=lambda trainer: trainer):
        recipe = execute(name)
        settings = ["data.train_batch_size=4", "actor.ppo_mini_batch_size=2", *PLAIN, *SMALL[name], *settings]
        words = [word for word in overrides(tmp_path / folder, tiny(), settings) if "adv_estimator" not in word]
        config = load_config(words, files=[RECIPES / name / "config.yaml"], schema=recipe[f"{CLASSES[name]}Config"])
        trainer = extend(keeping(recipe[f"{CLASSES[name]}Trainer"]))
        trainer(config).fit()
        run = Run(tmp_path / folder)
        run.steps, run.recipe = trainer.steps, recipe
        return run

    return go


def test_flowrl_against_a_loop(go, tiny):
    run, reference = go("flowrl", "a", "trainer.seed=5"), load(tiny()).requires_grad_(False)
    torch.manual_seed(5)
    head = run.recipe["log_z_head"](reference.config.hidden_size)

    def loss(model, old, mini, samples):
        total = 0
        for sample in mini:
            scores = [other.score for other in group_of(sample, samples)]
            reward = (sample.score - np.mean(scores)) / (np.std(scores, ddof=1) + 1e-6)
            log_z = head(model.model(torch.tensor([sample.prompt])).last_hidden_state[0].mean(0))[0]
            own = log_probs(model, sample)
            weight = (own.sum() - log_probs(old, sample).sum()).exp().clamp(0.8, 1.2).detach()
            total += weight * (log_z + own.mean() - 0.5 * reward - log_probs(reference, sample).mean()) ** 2
        return total / len(mini)

    before = {f"log_z.{name}": weight.clone() for name, weight in head.state_dict().items()}
    assert_same_change(run, tiny(), replay(tiny(), run.steps, loss, 6, head.parameters()))
    saved = load_file(run.model().parent / "modules.safetensors")
    expected = {f"log_z.{name}": weight - before[f"log_z.{name}"] for name, weight in head.state_dict().items()}
    assert relative_error({name: saved[name] - before[name] for name in before}, expected) < 2e-3


def test_gvpo_against_a_loop(go, tiny):
    def loss(model, old, mini, samples):
        """As the paper gives it: a weight on each response's log-likelihood."""
        total = 0
        for sample in mini:
            group = group_of(sample, samples)
            ratios = [(log_probs(model, y) - log_probs(old, y)).sum().item() for y in (sample, *group)]
            weight = sample.score - np.mean([y.score for y in group]) - 2 * (ratios[0] - np.mean(ratios[1:]))
            total -= 2 * weight * log_probs(model, sample).sum()
        return total / len(mini)

    run = go("gvpo", "a", "actor.ppo_micro_batch_size_per_gpu=2")
    assert_same_change(run, tiny(), replay(tiny(), run.steps, loss, 6))


def test_self_correction_against_a_loop(go, tiny):
    from tests.tiny import tiny_tokenizer

    run, tokenizer, reference = go("self_correct", "a"), tiny_tokenizer(), load(tiny()).requires_grad_(False)

    def text(sample):
        return tokenizer.decode(sample.response, skip_special_tokens=True)

    def score(sample):
        return 0.1 if sample.source == "flat" else sum(c.isascii() and c.isalpha() for c in text(sample)) / 8

    for samples in run.steps:
        assert len(samples) == 24
        for first, second in zip(samples[::2], samples[1::2], strict=True):
            chat = tokenizer.decode(second.prompt)
            assert chat.startswith(tokenizer.decode(first.prompt)) and "might be an error" in chat
            assert text(first).strip() in chat and first.score == pytest.approx(score(first))
            assert second.score == pytest.approx(score(second) + 0.5 * (score(second) - score(first)), abs=1e-6)

    def loss(model, old, mini, samples):
        total = 0
        for sample in mini:
            baseline = np.mean([other.score for other in group_of(sample, samples) if other is not sample])
            own = log_probs(model, sample)
            gap = log_probs(reference, sample) - own
            total += -(sample.score - baseline) * own.sum() + 0.3 * (gap.exp() - gap - 1).sum()
        return total / len(mini)

    assert_same_change(run, tiny(), replay(tiny(), run.steps, loss, 6))


@pytest.mark.parametrize("name", CLASSES)
def test_two_workers_give_one_workers_result(go, tiny, ray_pool, name):
    one, two = go(name, "one"), go(name, "two", *ON_TWO, extend=lambda trainer: on_pool(ray_pool(2), trainer))
    assert [[s.response for s in step] for step in one.steps] == [[s.response for s in step] for step in two.steps]
    assert relative_error(two.change(tiny()), one.change(tiny())) < 1e-3


@pytest.mark.parametrize("name", CLASSES)
def test_it_resumes_bit_for_bit(go, name):
    adam = "actor.optim.optimizer=AdamW", "actor.optim.lr=1e-3"
    whole = go(name, "whole", *adam, "trainer.total_training_steps=3")
    go(name, "parts", *adam, "trainer.total_training_steps=1")
    resumed = go(name, "parts", *adam, "trainer.total_training_steps=3")
    assert len(resumed.steps) == 2
    assert_identical(resumed, whole)


def test_self_correction_shows_the_end_of_a_long_attempt_and_keeps_the_rows_columns(go, tmp_path):
    (tmp_path / "trl.py").write_text(
        "def compute_score(completions, data_source): return list(range(len(data_source)))"
    )
    settings = "data.max_prompt_length=170", "data.max_response_length=64", "rollout.stop_token_ids=[]"
    run = go("self_correct", "a", *settings, f"custom_reward_function.path={tmp_path}/trl.py")
    assert len(run.steps[0]) == 24 and 150 < max(len(sample.prompt) for sample in run.steps[0]) <= 170


def test_a_loss_that_would_ignore_a_teacher_is_refused(go, tiny):
    with pytest.raises(ConfigError, match="GroupVariance reads no teacher"):
        go("gvpo", "a", "distillation.enabled=true", f"distillation.teacher_models.t.model_path={tiny()}")


def test_each_is_under_100_lines():
    assert all(len((RECIPES / name / "main.py").read_text().splitlines()) < 100 for name in CLASSES)
