"""Loops that make their own tasks."""

import sys

import pytest

from hybridrl.agent.environments.inert import inert_for_eval, inert_for_sympy
from hybridrl.config import load_config
from hybridrl.errors import HybridRLError
from tests.agent.environment_runs import Environments

LOOP = "actor_rollout_ref.rollout.agent.default_agent_loop"
SAYINGS = """
import random
from hybridrl.agent import AgentLoop, register_agent_loop

@register_agent_loop("plain")
class Plain(AgentLoop):
    gives_reward = True

    def __init__(self, context, kinds=12):
        super().__init__(context)

    async def run(self, task):
        await self.policy.chat(task.raw_prompt, max_tokens=4)
        return task.index % 3

@register_agent_loop("sayings")
class Sayings(Plain):
    @classmethod
    def tasks(cls, split, seed, kinds=12):
        draw = random.Random(seed)
        while True:
            yield {"prompt": f"Say {draw.randrange(kinds)}"}
"""
DICE = """
class Dice:
    def __init__(self, sides=6):
        pass

    def reset(self, seed, options):
        return f"Say {seed}", {}

    def step(self, action):
        return "", 0.5, True, False, {"won": True, "word": "left out"}
"""


@pytest.fixture
def envs(tmp_path, caller):
    return Environments(tmp_path, caller)


@pytest.fixture
def path(envs):
    return f"rollout.agent.path={envs.file('sayings.py', SAYINGS)}"


def texts(dataset):
    return [task.raw_prompt[-1]["content"] for task in dataset]


def test_naming_a_loop_turns_the_quick_start_off():
    config = load_config([f"{LOOP}=gym", "actor_rollout_ref.model.path=some/model"])
    assert config.data.train_files == config.data.val_files == ["loop:gym"]
    assert config.data.max_response_length == 512 and config.trainer.total_training_steps is None
    assert not [notice for notice in config.notices if "quick" in notice]
    assert load_config([f"{LOOP}=tool_agent"]).data.train_files == ["builtin:quickstart/train"]
    own = load_config([f"{LOOP}=gym", "actor_rollout_ref.model.path=some/model", "data.train_files=a.jsonl"])
    assert own.data.val_files == []


def test_tasks_repeat_for_a_seed_and_validation_is_apart_and_the_same_under_every_seed(envs, path):
    first, again, other = (
        envs.prompts("sayings", path, "data.train_max_samples=60", f"trainer.seed={seed}") for seed in (1, 1, 2)
    )
    assert len(first.train) == 60 and texts(first.train) == texts(again.train) != texts(other.train)
    assert len(held_out := texts(first.val_sets[None])) == 2 and held_out == texts(other.val_sets[None])
    assert len(set(texts(first.train))) == 10 and not set(held_out) & set(texts(first.train))


def test_a_loop_s_tasks_mix_with_a_file_under_that_file_s_column_names(envs, path):
    file = envs.file("more.jsonl", '{"text": "Say ab"}\n')
    settings = f"data.train_files=[loop:sayings,{file}]", "data.prompt_key=text", "data.train_max_samples=-1"
    prompts = envs.prompts("sayings", path, *settings, "data.lazy=true")
    assert len(prompts.train) == 10_001 and prompts.sources == {"sayings", "unknown"}
    assert prompts.identity()["number of prompts"] == 10_001


@pytest.mark.parametrize(
    ("loop", "arguments", "message"),
    [
        ("plain", {}, r"plain makes no tasks of its own\. Set data\.train_files"),
        ("sayings", {"kinds": 1}, r"no training task beyond its 1 for validation\. Let it make a wider range"),
        ("sayings", {"knds": 1}, r"loop_args\.sayings: .*'knds'\. It takes: kinds"),
        ("saying", {}, "Did you mean sayings"),
        ("gym", {"env": "Nothing-v0"}, r"loop_args\.gym\.env: .*Nothing"),
        ("gym", {"env": "Taxi-v4", "env_kwargs.size": 3}, r"loop_args\.gym\.env_kwargs: .*size"),
        ("openenv", {"env": "nowhere.py:app"}, r"loop_args\.openenv\.env: nowhere\.py:app is no URL"),
        ("verifiers", {"env": "a", "python": "/no/python"}, r"loop_args\.verifiers\.python: there is no program"),
        ("verifiers", {"env": "a"}, r"has no verifiers\. Name a Python .*verifiers\.python.*\[verifiers\]"),
    ],
)
def test_mistakes_are_refused_at_start_up(envs, path, loop, arguments, message):
    with pytest.raises(HybridRLError, match=message):
        envs.prompts(loop, path, **arguments)


@pytest.mark.parametrize(("loop", "extra"), [("reasoning_gym", "reasoning-gym"), ("skyrl_gym", "skyrl-gym")])
def test_a_missing_package_names_its_extra(envs, monkeypatch, loop, extra):
    monkeypatch.setitem(sys.modules, loop, None)
    with pytest.raises(HybridRLError, match=rf"pip install .*\[{extra}\]"):
        envs.prompts(loop, env="any")


def test_a_seeded_environment_needs_no_data_and_a_resumed_run_goes_on_with_its_tasks(envs, tmp_path, caller):
    env, settings = f"'{envs.file('dice.py', DICE)}:Dice'", ["data.system_prompt=Go", "trainer.test_freq=1"]
    metrics = envs.play("gym", *settings, env=env)
    seeds = [info["reset_seed"] for info in envs.batch["extra_info"]]
    assert [envs.said(row, "user") for row in range(4)] == [[f"Say {seed}"] for seed in seeds]
    assert len(set(seeds)) == 2 and envs.said(0, "system") == ["Go"]
    assert metrics["agent/env/won/mean"] == 1 and metrics["val-core/gym/reward/mean@1"] == 0.5
    envs.play("gym", *settings, "trainer.total_training_steps=2", env=env)
    unbroken = Environments(tmp_path / "unbroken", caller)
    unbroken.play("gym", *settings, "trainer.total_training_steps=2", env=env)
    assert envs.run.series("agent/failed") == [0, 0] and envs.said(0, "user") != [f"Say {seeds[0]}"]
    assert envs.batch["prompts"].tolist() == unbroken.batch["prompts"].tolist()


@pytest.mark.parametrize(
    ("answer", "for_eval", "for_sympy"),
    [
        ("[['Q', '_'], [-1, 2]]", True, False),
        ("0 1\n1 0", True, False),
        ("(3 + 4) * 5 / 2", False, True),
        ("3*x**12/4 - exp(x**2)*sqrt(x) + E**(2*x) + C", False, True),
        ("print(1)", False, False),
        ("x.y", False, False),
        ("sin('print(1)')", False, False),
        ("print(1)!", True, False),
        ("9**9**9", False, False),
        ("((9**99)**99)**99", False, False),
    ],
)
def test_only_inert_answers_reach_a_scorer_that_evaluates_them(answer, for_eval, for_sympy):
    assert (inert_for_eval(answer), inert_for_sympy(answer)) == (for_eval, for_sympy)
