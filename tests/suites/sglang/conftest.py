"""Real SGLang on CPU. The variables that are set here reach the engine's processes, and load the shim there."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

import pytest
import torch

SHIMMED = "1.0.1"
FOLDERS = [str(place / "shim") for place in Path(__file__).parents[:2]]
MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_5", "gpt_oss"}


def shim_variables(cache):
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    search_path = [*FOLDERS, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "SGLANG_CACHE_DIR": str(cache),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Read only with AMX, but needed for two workers on one NUMA node.
        "SGLANG_NCCL_SO_PATH": "absent",  # It takes torch's copy of NCCL as a sign of a GPU.
        # The rest only shorten the start.
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({file.stem for file in models.glob("*.py")} - MODELS),
        "TORCH_COMPILE_DISABLE": "1",
    }


@pytest.fixture(scope="session", autouse=True)
def shim(tmp_path_factory):
    assert importlib.metadata.version("sglang") == SHIMMED, f"The shim was written for SGLang {SHIMMED}."
    torch.set_num_threads(1)  # An engine's workers take this over, and would fight for the cores.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in shim_variables(tmp_path_factory.mktemp("sglang")).items():
            patch.setenv(name, value)
        for folder in FOLDERS:  # Ray's workers get this search path in place of the variable.
            patch.syspath_prepend(folder)
        patch.setenv("HYBRIDRL_ROLLOUT_API_KEY", "key-of-the-tests")
        yield
