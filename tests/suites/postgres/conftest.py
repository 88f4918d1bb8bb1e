import pytest

from tests.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    """`postgres.new_database()` is a value for `buffer.url`, and `postgres.restart(crash=True)` pulls the plug."""
    with running_postgres() as server:
        yield server
