"""The real packages. scripts/test.sh names the Pythons that have OpenEnv and verifiers."""

import os

import psutil
import pytest

from tests.agent.conftest import caller  # noqa: F401
from tests.agent.environment_runs import Environments

os.environ.update(DO_NOT_TRACK="1", GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")


@pytest.fixture
def envs(tmp_path, caller):  # noqa: F811
    """No server may outlive its run."""
    before = set(psutil.Process().children())
    yield Environments(tmp_path, caller)
    left = [child.cmdline() for child in set(psutil.Process().children()) - before]
    assert not [command for command in left if "uvicorn" in command or "verifiers_server" in str(command)]
