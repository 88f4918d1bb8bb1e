import asyncio
import os
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from hybridrl.agent.environments.openenv import _action
from hybridrl.agent.environments.openenv_client import Refused, open_session
from hybridrl.errors import HybridRLError
from hybridrl.runtime.processes import ChildProcess

PYTHON = os.environ["OPENENV_PYTHON"]
APPS = Path(__file__).parent / "served/openenv_apps.py"


def test_the_package_s_own_environment_trains_one_session_at_a_time(envs):
    """The one that `openenv init` writes. It echoes for ever, and its server has room for one session."""
    command = [Path(PYTHON).with_name("openenv"), "init", "echo", "--output-dir", envs.folder]
    subprocess.run(command, check=True, env=os.environ | {"PATH": ""})  # With uv, it would resolve a lock file.
    settings = "rollout.multi_turn.max_assistant_turns=2", "rollout.task_sets.openenv.max_new_tokens=3"
    metrics = envs.play("openenv", *settings, "rollout.agent.lockstep=0", env=envs.folder / "echo", python=PYTHON)
    for row, score in enumerate(envs.scores):
        replies = [reply.strip() for reply in envs.said(row, "assistant")]
        assert len(replies) == 2 and score == pytest.approx(sum(min(0.1 * len(reply), 1) for reply in replies))
        assert "Echo environment ready!" in envs.said(row, "user")[0] and "echoed_message" in envs.given(row)
    assert metrics["agent/env/step/mean"] == 2


def test_mcp_tools_are_the_model_s_tools_and_a_call_may_end_the_episode(envs):
    rows = [
        {"prompt": [{"role": "user", "content": "Say"}], "extra_info": {"reset_options": {"last": last}}}
        for last in (False, True)
    ]
    metrics = envs.play("openenv", rows=rows, env=f"'{APPS}:tools'", python=PYTHON)
    assert [envs.said(row, "tool") for row in (0, 1)] == [[str(round(20 * score))] for score in envs.scores[:2]]
    assert [len(envs.said(row, "assistant")) for row in range(4)] == [2, 2, 1, 1] and all(envs.scores)
    assert metrics["agent/tool_calls/mean"] == 1 and metrics["agent/tool_errors/mean"] == 0


def test_an_episode_whose_server_dies_is_failed_and_not_scored(envs):
    with pytest.raises(HybridRLError, match=r"(?s)4 of 4 episodes failed.*the environment's server failed"):
        envs.play("openenv", "data.val_files=[]", env=f"'{APPS}:tools'", python=PYTHON, env_kwargs="{dies:true}")


def test_a_server_by_its_url_with_structured_actions(envs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [PYTHON, "-m", "uvicorn", "openenv_apps:grid", f"--fd={fd}", f"--app-dir={APPS.parent}"]
        server = ChildProcess(command, pass_fds=[fd])

    async def moves():
        async with open_session(url, None, {}) as session:
            with pytest.raises(Refused, match="column: Field required"):
                await session.ask("step", _action('{"row": 2}'))
            return await session.ask("step", _action('So:\n```json\n{"row": 2, "column": 3}\n```'))

    with closing(server):
        assert asyncio.run(moves())["reward"] == 6
        settings = "rollout.multi_turn.max_assistant_turns=2", "rollout.task_sets.openenv.max_new_tokens=3"
        metrics = envs.play("openenv", *settings, "rollout.agent.lockstep=0", env=f"'{url}'")
    first, second = envs.said(0, "user")
    assert first.startswith(f"board {envs.batch['extra_info'][0]['reset_seed']}\n") and '"column"' in first
    assert "hidden" not in first and second == "Error: The reply must be one JSON object."
    assert metrics["agent/invalid_actions/mean"] == 2
    with pytest.raises(HybridRLError, match=r"openenv\.env: no OpenEnv server answers at"):
        envs.prompts("openenv", env=f"'{url}'")


def test_an_app_that_does_not_start_shows_why(envs):
    with pytest.raises(HybridRLError, match=r'(?s)openenv\.env: .*Attribute "grd" not found'):
        envs.prompts("openenv", env=f"'{APPS}:grd'", python=PYTHON)
