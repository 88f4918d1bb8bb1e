import functools

import pytest

from tests.models.kinds import Plain


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """`plain(kind)` is a tiny model of that kind, as transformers runs it."""
    return functools.cache(lambda kind: Plain(kind, tmp_path_factory.mktemp(kind)))
