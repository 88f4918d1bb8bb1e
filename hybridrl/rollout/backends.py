"""The back ends by name."""

import importlib

from hybridrl.rollout.server.adapter import EngineAdapter

_ADAPTERS = {"vllm": "VLLMAdapter", "sglang": "SGLangAdapter"}


def engine_adapter(name: str) -> type[EngineAdapter]:
    return getattr(importlib.import_module(f"hybridrl.rollout.{name}.adapter"), _ADAPTERS[name])
