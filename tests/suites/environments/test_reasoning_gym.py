import ast
import itertools
import os
import subprocess
import sys

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

from hybridrl.agent.environments import reasoning_gym as adapter
from hybridrl.agent.environments.reasoning_gym_entries import entries
from hybridrl.errors import HybridRLError

NAMES = sorted(DATASETS.keys() - {"composite"})


def test_a_mix_trains_with_each_task_s_own_settings_and_scorer(envs):
    settings = "data.train_batch_size=8", "actor.ppo_mini_batch_size=8", "trainer.test_freq=1"
    kwargs = "{max_digits:1,chain_sum:{max_terms:2}}"
    metrics = envs.play("reasoning_gym", *settings, env="[chain_sum,products]", env_kwargs=kwargs)
    assert {f"val-core/reasoning_gym/{name}/reward/mean@1" for name in ("chain_sum", "products")} <= metrics.keys()
    for row, info in enumerate(envs.batch["extra_info"]):
        entry, [reply] = ast.literal_eval(info["entry"]), envs.said(row, "assistant")
        assert envs.said(row, "user") == [entry["question"]] and entry["metadata"]["num_digits"] == 1
        expected = reasoning_gym.get_score_answer_fn(info["task"])(reply.strip(), entry)
        assert envs.scores[row] == pytest.approx(expected)


def test_no_validation_question_is_trained_on_even_where_there_are_few(envs):
    settings = "data.train_max_samples=500", "data.val_max_samples=50"
    prompts = envs.prompts("reasoning_gym", *settings, env="chain_sum", env_kwargs="{max_digits:1,max_terms:2}")
    train, val = ({task.raw_prompt[0]["content"] for task in rows} for rows in (prompts.train, prompts.val_sets[None]))
    assert len(prompts.train) == 500 and 100 < len(train) <= 150 and not train & val


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_answer_scores_as_in_the_package(name):
    generator = reasoning_gym.create_dataset(name, seed=0, size=500)
    for number, text in enumerate(itertools.islice(entries(name, {}, 0), 3)):
        entry = ast.literal_eval(text)
        original = generator[number] if name != "list_functions" else entry  # It differs from one call to the next.
        answer = (entry["answer"] or "none").strip()
        assert adapter.score(name, "{}", answer, text) == generator.score_answer(answer, original)


@pytest.mark.parametrize(("name", "answer"), [("prime_factorization", "no"), ("boxnet", "42"), ("game_of_life", "{}")])
def test_an_answer_on_which_the_scorer_raises_is_wrong(name, answer):
    assert adapter.score(name, "{}", answer, next(entries(name, {}, 0))) == 0


def test_every_task_repeats_in_another_process():
    program = f"""
from hybridrl.agent.environments.reasoning_gym import ReasoningGymLoop
for _, row in zip(range({3 * len(NAMES)}), ReasoningGymLoop.tasks("train", 1, {NAMES})):
    print(ascii(row))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}).splitlines()
        for seed in "12"
    )
    assert len(first) >= 3 * len(NAMES) and first == second


@pytest.mark.parametrize("name", ["countdown", "puzzle24", "simple_integration", "n_queens", "string_insertion"])
def test_an_answer_is_not_run_as_code(name, tmp_path):
    entry, answer = next(entries(name, {}, 0)), f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    assert adapter.score(name, "{}", answer, entry) == 0 and not (tmp_path / "ran").exists()
    reasoning_gym.get_score_answer_fn(name)(answer, ast.literal_eval(entry))
    assert (tmp_path / "ran").exists()  # The package by itself does run it.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "chain_sums"}, r"reasoning_gym\.env: .*Did you mean chain_sum\?"),
        ({"env": "chain_sum", "env_kwargs.terms": 2}, r"env_kwargs\.terms is no setting of chain_sum.*max_terms"),
        ({"env": "chain_sum", "env_kwargs.seed": 2}, r"trainer\.seed"),
        ({"env": "chain_sum", "env_kwargs.max_terms": 0}, "env_kwargs do not suit chain_sum: max_terms"),
        ({}, r"loop_args\.reasoning_gym: missing .*'env'"),
    ],
)
def test_mistakes_are_refused_at_start_up(envs, arguments, message):
    with pytest.raises(HybridRLError, match=message):
        envs.prompts("reasoning_gym", **arguments)
