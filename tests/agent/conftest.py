import pytest

from tests.agent.caller import Agents, save_caller


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def agents(tmp_path, caller):
    return Agents(tmp_path, caller)
