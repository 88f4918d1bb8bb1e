"""The real megatron-core on gloo, under the shim in `shim/`."""

import functools
import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from hybridrl.single_controller import RayResourcePool, ray_session
from tests.suites.megatron import ranks

# Other processes load it as they start: Ray's workers get this process's `sys.path`.
SHIM = Path(__file__).parent / "shim"
sys.path.insert(0, str(SHIM))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SHIM), os.environ.get("PYTHONPATH")]))
_shim = runpy.run_path(str(SHIM / "sitecustomize.py"))


@pytest.fixture(scope="module")
def ray_pool():
    """New workers for each file: the threads of gloo groups pile up over many layouts, and slow everything down."""
    with ray_session("local", min_cpus=6), ExitStack() as stack:
        yield functools.cache(lambda workers: stack.enter_context(RayResourcePool([workers])))


@pytest.fixture(scope="module")
def on(request):
    """`on(n, function, *arguments)` runs the function on each of n ranks, and returns a list by rank."""
    return ranks.runner(request)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name)` is the folder of one of `ranks.MODELS`."""
    return functools.cache(lambda name: ranks.save_model(name, tmp_path_factory.mktemp(name)))
