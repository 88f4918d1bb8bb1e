from typing import ClassVar

from tests.suites.engine_runs import EngineRuns


class TestRuns(EngineRuns):
    backend = "sglang"
    shape: ClassVar[dict] = {"intermediate_size": 64}  # On CPU it would pad a narrower MLP, but not its adapter.
