"""Workers in the driver's own process, where a debugger can follow them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from hybridrl.errors import ConfigError
from hybridrl.single_controller.cluster import environment, loopback_collectives
from hybridrl.single_controller.dispatch import Call
from hybridrl.single_controller.group import ResourcePool, WorkerGroup
from hybridrl.single_controller.host import Host

_ONE_AT_A_TIME = threading.RLock()  # As in a worker's own process, whichever thread calls.


class InlineResourcePool(ResourcePool):
    """Runs the ranks one after another, so only a pool of one can use collectives. Exceptions pass unwrapped."""

    def __init__(self, world_size: int = 1, device: str = "cpu") -> None:
        self.world_size = world_size
        self._hosts = [Host(rank, world_size, device, self._open_store, timeout=600) for rank in range(world_size)]

    def _open_store(self) -> dist.Store:
        if self.world_size > 1:
            raise ConfigError("Inline workers take turns in one process, so more than one cannot use collectives.")
        return dist.HashStore()

    def submit(self, role: str, method: str, calls: Sequence[Call | None], concurrent: bool) -> Callable[[], list[Any]]:
        called = [(host, call) for host, call in zip(self._hosts, calls, strict=True) if call is not None]
        if concurrent:
            futures = [host.serve(role, method, call) for host, call in called]
            return lambda: [future.result() for future in futures]
        with _ONE_AT_A_TIME, environment(loopback_collectives()):
            results = [host.call(role, method, call) for host, call in called]
        return lambda: results

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()


class InlineWorkerGroup(WorkerGroup):
    """A group on an `InlineResourcePool`."""
