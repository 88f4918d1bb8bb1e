"""Gives vLLM's CUDA wheel the CPU kernel library that it lacks. It does nothing in a process without vLLM."""

import gc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

LIBRARIES = ("vllm._C", "vllm._C_AVX2", "vllm._C_AVX512")


class KernelFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "vllm":
            # With an empty list of devices, vLLM turns to Triton though it finds no driver.
            os.environ["CUDA_VISIBLE_DEVICES"] = "" if os.environ.get("TRITON_INTERPRET") == "1" else "0"
            # Much of the start-up would go into collecting garbage among what it imports.
            gc.set_threshold(200_000)
            os.register_at_fork(before=gc.freeze)
        elif name in LIBRARIES:
            # An operator can be defined only once, so a second library is empty.
            if any(library in sys.modules for library in LIBRARIES):
                return importlib.machinery.ModuleSpec(name, None, is_package=True)
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("vllm_cpu_kernels.py"))
        return None


sys.meta_path.insert(0, KernelFinder)
