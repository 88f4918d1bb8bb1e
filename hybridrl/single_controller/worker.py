"""`Worker` and `@register`: what runs on each rank, and how the driver may call it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from hybridrl.single_controller.dispatch import DISPATCH_MODES, Dispatch, DispatchMode

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Registration:
    mode: DispatchMode
    blocking: bool
    reads: tuple[str, ...] | None
    stores: tuple[str, ...]
    layout: str = "data"


class Place(NamedTuple):
    """A rank's part in data-parallel calls. Ranks with the same shard get the same rows, and one of them reports."""

    shard: int | None  # None: it is not called.
    reports: bool = True


def register(
    dispatch_mode: str | DispatchMode = Dispatch.ALL_TO_ALL,
    *,
    blocking: bool = True,
    reads: Sequence[str] | None = None,
    stores: Sequence[str] = (),
    layout: str = "data",
) -> Callable[[F], F]:
    """Make a worker's method callable on its group.

    Plain methods run one at a time, in the order called. `async` ones run beside them.

    Args:
        dispatch_mode: How the arguments are split and the results joined.
        blocking: If false, the call returns a `Future` at once.
        reads: The only columns of a `DataProto` argument that are shipped.
        stores: Columns of the result that stay in the object store until something reads them.
        layout: Under `DP_COMPUTE_PROTO`, the entry of the workers' `places` that divides the rows.
    """
    mode = DISPATCH_MODES.get(dispatch_mode) if isinstance(dispatch_mode, str) else dispatch_mode

    def mark(method: F) -> F:
        method.__dict__["registration"] = Registration(
            mode, blocking, None if reads is None else tuple(reads), tuple(stores), layout
        )
        return method

    return mark


def registration_of(cls: type, name: str) -> Registration | None:
    """A subclass that overrides a registered method inherits its registration."""
    marks = (getattr(vars(base).get(name), "registration", None) for base in cls.__mro__)
    return next((mark for mark in marks if isinstance(mark, Registration)), None)


@dataclass(frozen=True)
class WorkerContext:
    rank: int
    world_size: int
    device: torch.device
    compute: Executor
    join_process_group: Callable[[], None]
    address: str = "127.0.0.1"


CONTEXT: ContextVar[WorkerContext] = ContextVar("worker context")


class Worker:
    """One rank of a group. The workers of all groups on a resource pool share a process, rank by rank."""

    def __init__(self) -> None:
        context = CONTEXT.get(None)
        if context is None:
            raise RuntimeError(f"A {type(self).__name__} is made by a worker group: RayWorkerGroup(pool, cls, ...).")
        self.rank = context.rank
        self.world_size = context.world_size
        self.device = context.device
        self.address = context.address  # Where other workers reach this node.
        # By layout, to be filled in `__init__`. Without an entry, each rank gets rows of its own.
        self.places: dict[str, Place] = {}
        # Where `async` methods do tensor work: two threads that both compute would fight over the cores.
        self.compute = context.compute
        self._join_process_group = context.join_process_group

    def init_process_group(self) -> None:
        """Set up `torch.distributed` over the pool, unless a colocated worker has."""
        self._join_process_group()

    def shutdown(self) -> None:
        """Called when an inline pool closes, whose process lives on."""
