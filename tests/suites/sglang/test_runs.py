from tests.suites.engine_runs import EngineRuns


class TestRuns(EngineRuns):
    backend = "sglang"
