"""Real vLLM on CPU. The variables that are set here reach the engine's processes, and load the shim there."""

import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def shim():
    folders = [str(place / "shim") for place in Path(__file__).parents[:2]]
    search_path = [*folders, os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "HYBRIDRL_ROLLOUT_API_KEY": "key-of-the-tests",  # So that a run can take over a server that a test started.
        # The rest only shorten the start. vLLM takes 15 s to inspect an architecture that is not in its cache.
        "VLLM_CACHE_ROOT": str(Path(sys.prefix, "vllm-cache")),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "TORCHDYNAMO_DISABLE": "1",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for folder in folders:  # Ray's workers get this search path in place of the variable.
            patch.syspath_prepend(folder)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
