"""The contract and the whole runs that every engine must pass."""

from typing import ClassVar

from tests.rollout import contract
from tests.suites import engine_runs
from tests.suites.vllm.servers import check_every_tensor


class TestContract(contract.RolloutContract):
    backend = "vllm"
    options: ClassVar[dict] = {"kv_cache_mb": 32}

    def test_it_holds_every_tensor_exactly(self, rollout, tmp_path):
        check_every_tensor(rollout, tmp_path, self.model(0))


class TestRuns(engine_runs.EngineRuns):
    backend = "vllm"
    settings = ("rollout.kv_cache_mb=32",)
