"""PyTorch's profiler, around all the roles of a worker's process."""

from pathlib import Path

import torch
from torch.profiler import _ExperimentalConfig

from hybridrl.single_controller import Dispatch, Worker, register


class ProfilerWorker(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def start(self) -> None:
        # Under the inline launcher, generation runs on another thread than this.
        self._profiler = torch.profiler.profile(experimental_config=_ExperimentalConfig(profile_all_threads=True))
        self._profiler.start()

    @register(Dispatch.ONE_TO_ALL)
    def stop(self, prefix: str) -> None:
        self._profiler.stop()
        Path(prefix).parent.mkdir(parents=True, exist_ok=True)
        self._profiler.export_chrome_trace(f"{prefix}_rank_{self.rank}.json.gz")
        del self._profiler
