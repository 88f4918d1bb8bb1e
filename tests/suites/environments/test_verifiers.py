import json
import os
from pathlib import Path

import pytest

from hybridrl.agent.environments.verifiers import VerifiersLoop
from hybridrl.errors import HybridRLError
from scripts.install import pip_settings, uv_environment

OWN = {"python": os.environ["VERIFIERS_PYTHON"], "env": str(Path(__file__).parent / "served/doubling.py")}


@pytest.fixture(autouse=True)
def installer(monkeypatch):
    """A harness installs its packages with uv, which should get them from where pip does."""
    for name, value in uv_environment(pip_settings()).items():
        monkeypatch.setenv(name, value)


def number(info):
    return json.loads(info["verifiers_task"])["number"]


def test_a_taskset_trains_through_its_harness_with_its_tools_rewards_and_metrics(envs):
    metrics = envs.play("verifiers", "trainer.test_freq=1", "trainer.val_before_train=false", **OWN)
    assert len(envs.batch) == 4  # The harness handed each reply back unchanged.
    for row, info in enumerate(envs.batch["extra_info"]):
        [result] = envs.said(row, "tool")
        assert envs.scores[row] == pytest.approx(10 * number(info) + 0.1 * int(result))
    assert metrics["agent/env/calls/mean"] == 1 and metrics["agent/turns/mean"] == 2 and metrics["actor/grad_norm"] > 0
    assert metrics["val-core/verifiers/doubling/reward/mean@1"] > 0


def test_an_episode_that_reaches_a_limit_is_still_scored(envs):
    envs.play("verifiers", "rollout.multi_turn.max_assistant_turns=1", "data.val_files=[]", **OWN)
    assert envs.batch["truncated"].all()
    assert [score // 10 for score in envs.scores] == [number(info) for info in envs.batch["extra_info"]]


@pytest.mark.parametrize(
    ("arguments", "training", "held_out"),
    [
        ({}, 18, None),
        ({"val_taskset.first": 100}, 20, range(100, 120)),
        ({"env_kwargs.taskset.endless": "true"}, 1500, range(2)),
    ],
)
def test_validation_is_apart(envs, arguments, training, held_out):
    prompts = envs.prompts("verifiers", "data.train_max_samples=1500", **OWN, **arguments)
    train, val = ({number(task.extra_info) for task in rows} for rows in (prompts.train, prompts.val_sets[None]))
    assert (len(train), len(val)) == (training, 2) and not train & val and val <= set(held_out or range(20))


def test_mistakes_are_refused_at_start_up(envs):
    cases = [
        ({"env": "no-such-taskset"}, r"verifiers\.env: .*no-such-taskset"),
        ({"env_kwargs": {"taskset": {"frst": 1}}}, r"verifiers\.env_kwargs\.taskset\.frst: "),
        ({"harness": "codx"}, r"verifiers\.harness: .*built-in harnesses"),
        ({"harness": "codex", "runtime": "subprocess"}, r"verifiers\.runtime: .*needs a container"),
        ({"env_kwargs": {"id": "user-sim"}}, r"exactly one of the agents \(assistant, user\)"),
    ]
    try:
        for arguments, message in cases:
            with pytest.raises(HybridRLError, match=message):
                VerifiersLoop.check(**OWN | arguments)
    finally:
        VerifiersLoop.shut_down()


def test_a_shell_is_not_given_this_machine_or_a_remote_sandbox_by_default(envs, monkeypatch):
    monkeypatch.setenv("PATH", str(envs.folder))
    with pytest.raises(HybridRLError, match=r"verifiers\.runtime: docker needs the program docker"):
        envs.prompts("verifiers", **OWN, harness="bash")


def test_runs_that_are_scored_against_each_other_are_refused(envs):
    settings = "data.val_files=[]", "rollout.agent.max_concurrent=1"
    with pytest.raises(HybridRLError, match=r"the policy had 2 runs in one episode"):
        envs.play("verifiers", *settings, **OWN, env_kwargs="{id:best-of-n,n:2}")
