"""Distillation, against plain loops."""

import json

import pytest
import torch

from hybridrl import DataProto
from hybridrl.config import ConfigError, load_config
from hybridrl.config.sections.distillation import TeacherConfig
from hybridrl.experience.served_teacher import ServedTeacher
from hybridrl.trainer import PPOTrainer
from tests.oracle import relative_error
from tests.replay import ON_TWO, PLAIN, assert_same_change, distributions, keeping, load, log_probs, replay, samples_of
from tests.runs import Recording, on_pool, overrides, train

LOSS = "distillation.distillation_loss"


@pytest.fixture(scope="module")
def teachers(tiny):
    return {"letters": tiny("qwen3", seed=1), "flat": tiny("llama", seed=2)}


def taught_by(teachers, mode="k3", alone=True):
    words = ["distillation.enabled=true", f"{LOSS}.loss_mode={mode}", f"{LOSS}.use_task_rewards={not alone}", *PLAIN]
    for key, path in teachers.items():
        words += [f"distillation.teacher_models.{key}.{part}" for part in (f"key={key}", f"model_path={path}")]
    return [*words, f"{LOSS}.topk=5", f"{LOSS}.use_policy_gradient={mode == 'k1'}"]


def divergence(mode, model, teacher, sample):
    own, theirs = log_probs(model, sample), log_probs(teacher, sample)
    student, target = distributions(model, sample), distributions(teacher, sample)
    top, ids = target.topk(5)
    return {
        "k1": (own - theirs).detach() * own,
        "k3": ((theirs - own).exp() - (theirs - own) - 1).clamp(max=10),
        "full": (student.exp() * (student - target)).sum(-1),
        "forward_kl_topk": (top.exp() * (top - student.gather(1, ids))).sum(-1).clamp(min=0),
    }[mode]


@pytest.mark.parametrize("mode", ["k3", "forward_kl_topk", "full", "k1"])
def test_each_row_learns_from_its_own_teacher(tmp_path, tiny, teachers, mode):
    trainer, models = keeping(PPOTrainer), {key: load(path).requires_grad_(False) for key, path in teachers.items()}
    run = train(tmp_path, tiny(), *taught_by(teachers, mode), trainer=trainer)

    def loss(model, old, mini, samples):
        return torch.cat([divergence(mode, model, models[sample.source], sample) for sample in mini]).mean()

    assert {sample.source for sample in trainer.steps[0]} == set(teachers)
    assert_same_change(run, tiny(), replay(tiny(), trainer.steps, loss))


def test_beside_a_reward_the_gradients_add_up(tmp_path, tiny, teachers):
    def change(name, *settings):
        return train(tmp_path / name, tiny(), "trainer.total_training_steps=1", *PLAIN, *settings).change(tiny())

    reward, teacher = change("reward"), change("teacher", *taught_by(teachers))
    both = change("both", *taught_by(teachers, alone=False), f"{LOSS}.distillation_loss_coef=0.5")
    assert relative_error(both, {name: reward[name] + 0.5 * teacher[name] for name in both}) < 2e-3


@pytest.mark.parametrize(
    ("mode", "more"),
    [("forward_kl_topk", ()), ("full", ()), ("k3", ("distillation.nnodes=1", "distillation.n_gpus_per_node=1"))],
)
@pytest.mark.slow_after(1)
def test_two_workers_give_one_workers_result(tmp_path, tiny, teachers, ray_pool, mode, more):
    one = train(tmp_path / "one", tiny(), *taught_by(teachers, mode))
    two = train(tmp_path / "two", tiny(), *taught_by(teachers, mode), *ON_TWO, *more, trainer=on_pool(ray_pool(2)))
    assert relative_error(two.change(tiny()), one.change(tiny())) < 1e-3


def test_the_kl_to_both_teachers_falls(tmp_path, tiny, teachers):
    settings = f"""
        data.val_files={tmp_path}/rows.jsonl trainer.total_training_steps=8 actor.optim.optimizer=AdamW
        actor.optim.lr=3e-3 rollout.val_kwargs.do_sample=true
    """
    run = train(tmp_path, tiny(), *taught_by(teachers, "full"), *settings.split())
    for source in teachers:
        before, after = run.series(f"val-aux/{source}/teacher_kl/mean@1")
        assert 0 < after < 0.9 * before


def test_a_data_source_without_a_teacher_is_named(tmp_path, tiny, teachers):
    wrong = {"letters": teachers["letters"], "flats": teachers["flat"]}
    with pytest.raises(ConfigError, match="'flat', which is the key of no teacher"):
        train(tmp_path, tiny(), *taught_by(wrong))


def test_a_loss_that_ignores_the_teacher_is_refused(tmp_path, tiny, teachers):
    with pytest.raises(ConfigError, match="does not depend on the teacher"):
        load_config(overrides(tmp_path, tiny(), [*taught_by(teachers, "k1"), f"{LOSS}.use_policy_gradient=false"]))


def test_a_dry_run_plans_the_teachers(tmp_path, tiny, teachers, capsys):
    PPOTrainer(load_config(overrides(tmp_path, tiny(), [*taught_by(teachers), "trainer.dry_run=true"]))).fit()
    assert "teacher_flat" in capsys.readouterr().out


def test_any_column_can_choose_the_teacher_whose_temperature_is_1(tmp_path, tiny, teachers):
    def go(column):
        words = [*taught_by(teachers), f"distillation.teacher_key={column}", "rollout.temperature=0.5"]
        config = load_config(overrides(tmp_path, tiny(), [*words, "trainer.total_training_steps=1"]))
        row = {"prompt": "Hi", "data_source": "letters", "reward_model": {}, "extra_info": {}, "ability": "flat"}
        (tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * 5)
        Recording(config).fit()

    with pytest.raises(ConfigError, match="no column abilty"):
        go("abilty")
    go("ability")
    sample = samples_of(Recording.seen)[0]
    expected = log_probs(load(teachers["flat"]), sample).tolist()
    assert Recording.seen["teacher_log_probs"][0, : len(expected)].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_servers_tokens_beyond_the_tokenizer_have_no_weight(monkeypatch):
    async def answer(*_):
        found = {"7": {"logprob": -3.0}, "300": {"logprob": -0.1}, "9": {"logprob": -1.0}}
        return {"choices": [{"prompt_logprobs": [None, found]}]}

    teacher = ServedTeacher("t", TeacherConfig(url="http://127.0.0.1:1"), 1, 259)
    monkeypatch.setattr(teacher, "_post", answer)
    tokens = {"prompts": [[5]], "responses": [[7]], "attention_mask": [[1, 1]], "response_mask": [[1]]}
    taught = teacher.teach(DataProto.from_dict({name: torch.tensor(rows) for name, rows in tokens.items()}), 2)
    assert taught["candidate_ids"][0].tolist() == [[0, 9]] and taught["teacher_log_probs"].tolist() == [[-3]]
    assert torch.tensor(taught["teacher_topk_log_probs"][0]).exp()[0].tolist() == pytest.approx([0, 0.3679], abs=1e-4)
