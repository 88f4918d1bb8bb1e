"""What a recipe can ask for beyond an estimator and a per-token loss."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from hybridrl.config import ConfigError
from hybridrl.reward import REWARD_MANAGERS, RewardManager
from hybridrl.trainer import PPOTrainer
from tests.oracle import relative_error
from tests.replay import (
    ON_TWO,
    PLAIN,
    assert_identical,
    assert_same_change,
    distributions,
    group_of,
    keeping,
    load,
    log_probs,
    replay,
    samples_of,
)
from tests.runs import Recording, on_pool, train

MOVING = "actor.use_kl_loss=true", "actor.kl_loss_coef=2", "ref.sync_interval=1", "ref.mixup_alpha=0.25"


@dataclass
class Wide:
    outputs = ("hidden_states", "topk_log_probs", "prompt_hidden_states")
    columns = ("response_mask", "data_source")
    topk = 3

    def __call__(self, outputs, batch, info):
        tokens = outputs["hidden_states"][..., 0] + outputs["topk_log_probs"] @ torch.tensor([1.0, 2, 3])
        rows = (tokens * batch["response_mask"]).sum(-1) + outputs["prompt_hidden_states"][:, 1]
        return rows @ torch.tensor(np.where(batch["data_source"] == "flat", -0.01, 0.02)).float(), {}


class WideTrainer(PPOTrainer):
    def __init__(self, config):
        super().__init__(config)
        self.actor_loss = Wide()


def test_a_loss_reads_hidden_states_the_likeliest_tokens_and_text_columns(tmp_path, tiny):
    def loss(model, old, mini, samples):
        total = 0
        for sample in mini:
            states, at = model.model(torch.tensor([sample.prompt + sample.response]))[0][0], len(sample.prompt)
            top = distributions(model, sample).topk(3).values @ torch.tensor([1.0, 2, 3])
            own = states[at - 1 : -1, 0].sum() + top.sum() + states[:at, 1].mean()
            total += own * (-0.01 if sample.source == "flat" else 0.02)
        return total

    trainer = keeping(WideTrainer)
    assert_same_change(train(tmp_path, tiny(), *PLAIN, trainer=trainer), tiny(), replay(tiny(), trainer.steps, loss))


@pytest.mark.parametrize("layout", [(), ("actor.fsdp_config.ulysses_sequence_parallel_size=2",)])
def test_those_outputs_are_the_same_on_two_workers(tmp_path, tiny, ray_pool, layout):
    one = train(tmp_path / "one", tiny(), *PLAIN, trainer=WideTrainer)
    two = train(tmp_path / "two", tiny(), *PLAIN, *ON_TWO, *layout, trainer=on_pool(ray_pool(2), WideTrainer))
    assert relative_error(two.change(tiny()), one.change(tiny())) < 1e-3


def advantage(sample, samples):
    scores = [other.score for other in group_of(sample, samples)]
    return (sample.score - np.mean(scores)) / (np.std(scores, ddof=1) + 1e-6)


def test_the_reference_is_a_moving_average(tmp_path, tiny):
    trainer, reference = keeping(PPOTrainer), load(tiny()).requires_grad_(False)
    run = train(tmp_path, tiny(), *PLAIN, *MOVING, "trainer.total_training_steps=3", trainer=trainer)
    seen = []

    def loss(model, old, mini, samples):
        own = torch.cat([log_probs(model, sample) for sample in mini])
        gap = torch.cat([log_probs(reference, sample) for sample in mini]) - own
        gains = torch.tensor([advantage(sample, samples) for sample in mini for _ in sample.response])
        seen.append((gap.exp() - gap - 1).mean())
        return -(gains * own).mean() + 2 * seen[-1]

    def move(model):
        for average, weight in zip(reference.parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.25)

    assert_same_change(run, tiny(), replay(tiny(), trainer.steps, loss, after_step=move))
    assert run.series("actor/kl_loss") == pytest.approx([kl.item() for kl in seen], rel=0.01, abs=1e-7)


@pytest.mark.parametrize("more", [(), ("model.lora_rank=2", "actor.optim.lr=1")])
@pytest.mark.slow_after(1)
def test_a_moving_reference_resumes_bit_for_bit_and_on_two_workers(tmp_path, tiny, ray_pool, more):
    steps, settings = "trainer.total_training_steps=", (*MOVING, *more)
    whole = train(tmp_path / "whole", tiny(), *settings, steps + "3")
    for name in ("parts", "two"):
        train(tmp_path / name, tiny(), *settings, steps + "2")
    parts = train(tmp_path / "parts", tiny(), *settings, steps + "3")
    assert parts.series("actor/kl_loss") == whole.series("actor/kl_loss") and whole.series("actor/kl_loss")[2] > 0
    if not more:
        assert_identical(parts, whole)
    two = train(tmp_path / "two", tiny(), *settings, steps + "3", *ON_TWO, trainer=on_pool(ray_pool(2)))
    assert two.series("actor/kl_loss") == pytest.approx(whole.series("actor/kl_loss"), rel=0.01)


def test_generate_works_in_every_hook_and_changes_no_step(tmp_path, tiny):
    found = []

    class Curious(PPOTrainer):
        def ask(self):
            batch = self.generate(["Hi", {"prompt": "Ho", "data_source": "flat"}], n=2)
            assert list(batch["index"]) == [0, 0, 1, 1]
            found.append(samples_of(batch))

        def annotate(self, batch):
            self.ask()
            return super().annotate(batch)

        def update_actor(self, batch):
            self.ask()
            return super().update_actor(batch)

    assert_identical(train(tmp_path / "a", tiny(), trainer=Curious), train(tmp_path / "b", tiny()))
    assert len(found) == 4 and len({tuple(samples[0].response) for samples in found}) == 4
    assert [sample.score for sample in found[0][2:]] == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("more", [(), ("trainer.max_staleness=1",)])
def test_the_rollout_returns_its_likeliest_tokens(tmp_path, tiny, more):
    train(tmp_path, tiny(), "rollout.topk_log_probs=4", "trainer.total_training_steps=1", *more, trainer=Recording)
    batch = Recording.seen
    for i, sample in enumerate(samples_of(batch)):
        values, ids = distributions(load(tiny()), sample).detach().topk(4)
        assert batch["rollout_topk_ids"][i].tolist() == ids.tolist()
        np.testing.assert_allclose(batch["rollout_topk_log_probs"][i], values, atol=1e-4)


def test_reinforce_in_bypass_mode_weights_each_update_by_the_policy_of_that_moment(tmp_path, tiny):
    keys = "bypass_mode=true loss_type=reinforce rollout_is=sequence rollout_is_batch_normalize=true"
    settings = [f"algorithm.rollout_correction.{key}" for key in keys.split()]
    trainer = keeping(PPOTrainer)
    run = train(
        tmp_path, tiny(), *PLAIN, *settings, "data.train_batch_size=6", "actor.ppo_mini_batch_size=2", trainer=trainer
    )

    def loss(model, old, mini, samples):
        own = [log_probs(model, sample).sum() for sample in mini]
        weights = torch.stack([(p - log_probs(old, s).sum()).exp().detach() for p, s in zip(own, mini, strict=True)])
        weights = weights.clamp(max=2) / weights.clamp(max=2).mean()
        total = sum(w * advantage(s, samples) * p for w, s, p in zip(weights, mini, own, strict=True))
        return -total / sum(len(sample.response) for sample in mini)

    assert_same_change(run, tiny(), replay(tiny(), trainer.steps, loss, 6))


class AsInVerl:
    def __init__(self, tokenizer, num_examine, compute_score=None, reward_fn_key="data_source"):
        self.tokenizer, self.compute_score = tokenizer, compute_score

    def __call__(self, data, return_dict=False):
        scores = torch.zeros_like(data.batch["responses"], dtype=torch.float32)
        for i in range(len(data)):
            item = data[i]
            length = item.batch["attention_mask"][item.batch["prompts"].shape[-1] :].sum()
            text = self.tokenizer.decode(item.batch["responses"][:length], skip_special_tokens=True)
            score = self.compute_score(data_source=item.non_tensor_batch["data_source"], solution_str=text)
            scores[i, length - 1] = score["score"] if isinstance(score, dict) else score
        return {"reward_tensor": scores, "reward_extra_info": {"seen": [1] * len(data)}} if return_dict else scores


class ReturnsATensor(RewardManager):
    def __call__(self, batch):
        return AsInVerl(self.tokenizer, 0, self.compute_score)(batch)


TRL = """
def compute_score(prompts, completions, data_source, **_):
    shares = [sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions]
    return [0.1 if source == "flat" else share for source, share in zip(data_source, shares)]
"""
BATCH = TRL.replace("prompts, ", "").replace("completions", "solution_strs").replace("data_source", "data_sources")


def test_every_form_of_a_reward_gives_the_same_run(tmp_path, tiny, monkeypatch):
    managers = {"verl": AsInVerl, "tensor": ReturnsATensor}
    monkeypatch.setattr(REWARD_MANAGERS, "_entries", REWARD_MANAGERS._entries | managers)
    expected, key = train(tmp_path / "plain", tiny()), "reward.reward_manager.name="
    for name in (*managers, "dapo"):
        assert_identical(train(tmp_path / name, tiny(), key + name), expected)
    assert_identical(train(tmp_path / "trl", tiny(), reward=TRL), expected)
    assert_identical(train(tmp_path / "batch", tiny(), key + "batch", reward=BATCH), expected)


def test_a_frozen_role_takes_no_weights_that_a_resume_would_lose(tmp_path, tiny):
    class ByHand(PPOTrainer):
        def annotate(self, batch):
            self.ref_policy.load_checkpoint(str(tmp_path))

    with pytest.raises(ConfigError, match="sync_interval"):
        train(tmp_path, tiny(), "actor.use_kl_loss=true", trainer=ByHand)
