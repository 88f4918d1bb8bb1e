from typing import ClassVar

from tests.rollout import families


class TestVision(families.VisionContract):
    backend, kind = "sglang", "qwen3_vl"
    options: ClassVar[dict] = {"kv_cache_mb": 32}


class TestSinks(families.FamilyContract):
    backend, kind = "sglang", "gpt_oss"
    shape: ClassVar[dict] = {"intermediate_size": 64}  # The CPU's kernels take experts in multiples of 32.
    options: ClassVar[dict] = {"kv_cache_mb": 32}


class TestHybrid(families.VisionContract):
    backend, kind = "sglang", "qwen3_5"
    options: ClassVar[dict] = {"kv_cache_mb": 32}
