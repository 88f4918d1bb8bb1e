"""What a back end does. `Buffer` builds the waiting, the retries, the strategies and the checks on top of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from hybridrl.errors import HybridRLError
from hybridrl.protocol import DataProto

# An experience is in one of these states. A deleted one leaves its key behind.
UNREAD, REPLAYABLE, USED_UP, DELETED = range(4)

# A store walks an index in each of these orders, so a read does not slow down as the store grows. `-` is descending.
ORDERINGS = {
    "fifo": ("order", "id"),
    "lru": ("last_step", "order", "id"),
    "lfu": ("reads", "order", "id"),
    "priority": ("-priority", "order", "id"),
    "version": ("version", "id"),
    "earliest": ("id",),
    "latest": ("-id",),
}


class StorageError(HybridRLError):
    """A buffer cannot be used, or does not hold what it should."""


class Unavailable(StorageError):
    """A failure that may pass. The transaction took place whole or not at all, and nobody knows which."""


class Entry(NamedTuple):
    """An experience without its rows."""

    id: int  # Counts arrivals, from 1.
    key: str
    order: int
    version: int
    priority: float
    reads: int = 0
    last_step: int = 0  # Of its latest read.

    def state(self, max_reads: int) -> int:
        return UNREAD if not self.reads else USED_UP if 0 < max_reads <= self.reads else REPLAYABLE

    def rank(self, ordering: str) -> tuple[Any, ...]:
        return tuple(-getattr(self, f[1:]) if f[0] == "-" else getattr(self, f) for f in ORDERINGS[ordering])


class Record(NamedTuple):
    """An experience on its way in. The store gives the entry its id."""

    entry: Entry
    payload: bytes
    samples: Sequence[Mapping[str, Any]] = ()


class Query(NamedTuple):
    """What a read may take."""

    step: int
    states: tuple[int, ...]
    order: int | None = None
    min_version: int | None = None

    def admits(self, entry: Entry) -> bool:
        """Whatever its state."""
        recent = self.min_version is None or entry.version >= self.min_version
        return recent and entry.last_step < self.step and self.order in (None, entry.order)


class Store(ABC):
    """One thread at a time calls its methods, inside `transaction`, and changes it once in each."""

    kind: str
    name: str  # For messages, so without secrets.
    identity: str  # Drawn when the store is made.

    @abstractmethod
    def transaction(self, changes: bool) -> AbstractContextManager[Any]:
        """With `changes`, no other process changes the store meanwhile. Every failure becomes a `StorageError`."""

    def describe(self, rows: DataProto) -> list[dict[str, Any]]:
        """A record's `samples`, if the store shows them to people. It needs no transaction."""
        return []

    @abstractmethod
    def unread(self) -> int: ...

    @abstractmethod
    def known(self, keys: Sequence[str]) -> set[str]:
        """Those that were ever stored."""

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """Each one's JSON text."""

    @abstractmethod
    def add(self, records: Sequence[Record], notes: Mapping[str, str]) -> None: ...

    @abstractmethod
    def walk(self, query: Query, state: int, ordering: str, limit: int) -> list[Entry]:
        """The first entries in this state that the query admits."""

    @abstractmethod
    def entries(self, ids: Sequence[int]) -> dict[int, Entry]:
        """Those that exist and are not deleted."""

    @abstractmethod
    def payloads(self, ids: Sequence[int]) -> list[bytes]: ...

    @abstractmethod
    def record_read(self, ids: Sequence[int], step: int, receipt: str) -> None: ...

    @abstractmethod
    def recall_read(self, step: int, receipt: str) -> list[int]:
        """The ids that were recorded under this receipt, if any were."""

    @abstractmethod
    def count_reads(self, step: int) -> int:
        """Of single experiences, up to and including `step`."""

    @abstractmethod
    def undo_reads(self, step: int) -> None:
        """Those after `step`."""

    @abstractmethod
    def delete(self, step: int, min_version: int | None) -> None:
        """What was last read by `step`, and is used up or older than `min_version`."""

    @abstractmethod
    def deleted_through(self) -> int:
        """The latest step at which an experience that is now deleted was read."""

    @abstractmethod
    def close(self) -> None: ...
