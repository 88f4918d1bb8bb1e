"""A store's bookkeeping in memory, for the queue and for files. It changes only by events, which are plain data."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sortedcontainers import SortedList

from hybridrl.buffer.store import REPLAYABLE, UNREAD, USED_UP, Entry, Query, Record, Store


class Ledger(Store):
    def __init__(self, max_reads: int) -> None:
        self._max_reads = max_reads
        self._keys: set[str] = set()  # One for each id that was given out.
        self._entries: dict[int, Entry] = {}
        self._notes: dict[str, str] = {}
        self._members: dict[int, set[int]] = {UNREAD: set(), REPLAYABLE: set(), USED_UP: set()}
        self._indexes: dict[int, dict[str, SortedList]] = defaultdict(dict)  # Each is made when it is first walked.
        # By step and receipt: each id that was read, with the step at which it was read before.
        self._reads: dict[int, dict[str, dict[int, int]]] = defaultdict(dict)
        self._deleted_through = 0

    def unread(self) -> int:
        return len(self._members[UNREAD])

    def known(self, keys: Sequence[str]) -> set[str]:
        return self._keys.intersection(keys)

    def notes(self) -> dict[str, str]:
        return dict(self._notes)

    def walk(self, query: Query, state: int, ordering: str, limit: int) -> list[Entry]:
        if ordering not in (indexes := self._indexes[state]):
            indexes[ordering] = SortedList(self._entries[i].rank(ordering) for i in self._members[state])
        ranks: Iterator[tuple[Any, ...]] = iter(indexes[ordering])
        if ordering == "fifo" and query.order is not None:
            ranks = indexes[ordering].irange((query.order,), (query.order, math.inf))
        elif ordering == "version":
            ranks = indexes[ordering].irange((query.min_version,))
        return list(itertools.islice(filter(query.admits, (self._entries[abs(rank[-1])] for rank in ranks)), limit))

    def entries(self, ids: Sequence[int]) -> dict[int, Entry]:
        return {i: self._entries[i] for i in ids if i in self._entries}

    def record_read(self, ids: Sequence[int], step: int, receipt: str) -> None:
        self._commit({"read": list(ids), "step": step, "receipt": receipt})

    def recall_read(self, step: int, receipt: str) -> list[int]:
        return list(self._reads[step].get(receipt, ()))

    def count_reads(self, step: int) -> int:
        return sum(len(ids) for at, reads in self._reads.items() if at <= step for ids in reads.values())

    def undo_reads(self, step: int) -> None:
        if any(at > step for at in self._reads):
            self._commit({"rewind": step})

    def delete(self, step: int, min_version: int | None) -> None:
        replayable = () if min_version is None else self._members[REPLAYABLE]
        spent = [*self._members[USED_UP], *(i for i in replayable if self._entries[i].version < (min_version or 0))]
        if ids := sorted(i for i in spent if self._entries[i].last_step <= step):
            self._commit({"delete": ids})

    def deleted_through(self) -> int:
        return self._deleted_through

    def _arrival(self, records: Sequence[Record], notes: Mapping[str, str]) -> dict[str, Any]:
        return {
            "add": [[r.entry.key, r.entry.order, r.entry.version, r.entry.priority] for r in records],
            "notes": notes,
        }

    def _commit(self, event: dict[str, Any]) -> None:
        self._apply(event)

    def _apply(self, event: dict[str, Any]) -> None:
        match event:
            case {"add": added, "notes": notes}:
                for key, order, version, priority in added:
                    self._keys.add(key)
                    self._put(Entry(len(self._keys), key, order, version, priority))
                self._notes |= notes
            case {"read": ids, "step": step, "receipt": receipt}:
                self._reads[step][receipt] = {i: self._entries[i].last_step for i in ids}
                for entry in map(self._remove, ids):
                    self._put(entry._replace(reads=entry.reads + 1, last_step=step))
            case {"rewind": step}:
                for at in sorted((at for at in self._reads if at > step), reverse=True):
                    for i, before in itertools.chain(*(read.items() for read in self._reads.pop(at).values())):
                        entry = self._remove(i)
                        self._put(entry._replace(reads=entry.reads - 1, last_step=before))
            case {"delete": ids}:
                self._deleted_through = max(self._deleted_through, *(self._remove(i).last_step for i in ids))
            case _:
                raise ValueError("no known event")

    def _put(self, entry: Entry) -> None:
        state = entry.state(self._max_reads)
        self._entries[entry.id] = entry
        self._members[state].add(entry.id)
        for ordering, index in self._indexes[state].items():
            index.add(entry.rank(ordering))

    def _remove(self, number: int) -> Entry:
        entry = self._entries.pop(number)
        state = entry.state(self._max_reads)
        self._members[state].remove(number)
        for ordering, index in self._indexes[state].items():
            index.remove(entry.rank(ordering))
        return entry
