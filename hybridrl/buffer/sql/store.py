"""A store's operations as SQL."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from hybridrl.buffer.sql import schema
from hybridrl.buffer.sql.database import Database
from hybridrl.buffer.sql.schema import FIELDS, experiences, info, payloads, reads, texts
from hybridrl.buffer.store import DELETED, REPLAYABLE, UNREAD, USED_UP, Entry, Query, Record, StorageError, Store
from hybridrl.protocol import DataProto

_CHUNK = 5000  # Values in one statement; SQLite takes 32,766.
_e = experiences.c


class SqlStore(Store):
    kind = "sql"
    _connection: sa.Connection

    def __init__(self, place: str | Path, max_reads: int) -> None:
        self._database, self._max_reads = Database(place), max_reads
        self.name, self.identity = self._database.name, ""
        self._states_checked = False

    @contextlib.contextmanager
    def transaction(self, changes: bool) -> Iterator[None]:
        if not self.identity:
            with self._database.transaction(exclusive=True) as connection:
                identity = schema.prepare(connection, self.name, self._max_reads)
            self.identity = identity
        self._states_checked = False
        with self._database.transaction(changes) as self._connection:
            yield

    def describe(self, rows: DataProto) -> list[dict[str, Any]]:
        return schema.describe(rows)

    def unread(self) -> int:
        return self._number(info.c.unread)

    def known(self, keys: Sequence[str]) -> set[str]:
        return {key for (key,) in self._select_among(_e.key, keys, _e.key)}

    def notes(self) -> dict[str, str]:
        return {name: value for name, value in self._connection.execute(schema.notes.select())}

    def add(self, records: Sequence[Record], notes: Mapping[str, str]) -> None:
        if notes:
            self._connection.execute(schema.notes.delete().where(schema.notes.c.name.in_(notes)))
            self._insert(schema.notes, [{"name": name, "value": value} for name, value in notes.items()])
        if not records:
            return
        numbered = list(enumerate(records, self._number(info.c.last_id) + 1))
        names = [column.name for column in FIELDS.values()]
        self._insert(experiences, [dict(zip(names, r.entry, strict=True), id=i, state=UNREAD) for i, r in numbered])
        self._insert(payloads, [{"id": i, "payload": record.payload} for i, record in numbered])
        self._insert(texts, [{"id": i, **sample} for i, record in numbered for sample in record.samples])
        self._set(last_id=numbered[-1][0], unread=info.c.unread + len(records))

    def walk(self, query: Query, state: int, ordering: str, limit: int) -> list[Entry]:
        self._check_states()
        # Each clause is spelled so that only the ordering's own index fits: `+ 0` keeps a column's index out of it.
        where, keys = [_e.state == state, _e.last_step + 0 < query.step], schema.sort_keys(ordering)
        if ordering in ("earliest", "latest"):  # Or the primary key would do, and lead through every other state.
            where[0] = _e.state.between(state, state)
            keys.insert(0, _e.state if ordering == "earliest" else _e.state.desc())
        if query.order is not None:
            where.append(_e.batch == query.order)
        if query.min_version is not None:
            where.append((_e.version if ordering == "version" else _e.version + 0) >= query.min_version)
        statement = sa.select(*FIELDS.values()).where(*where).order_by(*keys).limit(limit)
        return [Entry(*row) for row in self._connection.execute(statement).all()]

    def entries(self, ids: Sequence[int]) -> dict[int, Entry]:
        rows = self._select_among(_e.id, ids, *FIELDS.values(), _e.state)
        return {fields[0]: Entry(*fields) for *fields, state in rows if state != DELETED}

    def payloads(self, ids: Sequence[int]) -> list[bytes]:
        found = {i: payload for i, payload in self._select_among(payloads.c.id, ids, *payloads.c)}
        if missing := set(ids) - found.keys():
            raise StorageError(f"Cannot use {self.name}: {payloads.name} lacks the id {min(missing)}.")
        return [found[i] for i in ids]

    def record_read(self, ids: Sequence[int], step: int, receipt: str) -> None:
        self._insert(reads, [{"id": i, "step": step, "receipt": receipt, "position": n} for n, i in enumerate(ids)])
        counts = {"consumed": _e.consumed + 1, "last_step": step, "state": self._state(_e.consumed + 1)}
        update, first_reads = experiences.update().values(counts), 0
        for chunk in _chunks(ids):
            self._connection.execute(update.where(_e.id.in_(chunk)))
            first_reads += self._count(experiences, _e.id.in_(chunk), _e.consumed + 0 == 1)
        self._set(unread=info.c.unread - first_reads)

    def recall_read(self, step: int, receipt: str) -> list[int]:
        statement = sa.select(reads.c.position, reads.c.id).where(reads.c.step == step, reads.c.receipt == receipt)
        return [i for _, i in sorted(map(tuple, self._connection.execute(statement)))]

    def count_reads(self, step: int) -> int:
        return self._count(reads, reads.c.step <= step)

    def undo_reads(self, step: int) -> None:
        self._check_states()
        kept = sa.and_(reads.c.id == _e.id, reads.c.step + 0 <= step)
        count = sa.select(sa.func.count()).where(kept).scalar_subquery()
        last = sa.select(sa.func.coalesce(sa.func.max(reads.c.step), 0)).where(kept).scalar_subquery()
        update = experiences.update().values(consumed=count, last_step=last, state=self._state(count))
        self._connection.execute(update.where(_e.state.in_([REPLAYABLE, USED_UP]), _e.last_step > step))
        self._connection.execute(reads.delete().where(reads.c.step > step))
        self._set(unread=self._count(experiences, _e.state == UNREAD))

    def delete(self, step: int, min_version: int | None) -> None:
        self._check_states()
        kinds = [_e.state == USED_UP]
        if min_version is not None:
            kinds.append(sa.and_(_e.state == REPLAYABLE, _e.version < min_version))
        select = sa.select(_e.id, _e.last_step).where(_e.last_step <= step)
        spent = {i: last_step for kind in kinds for i, last_step in self._connection.execute(select.where(kind))}
        for chunk in _chunks(list(spent)):
            self._connection.execute(experiences.update().where(_e.id.in_(chunk)).values(state=DELETED))
            for table in (payloads, texts):
                self._connection.execute(table.delete().where(table.c.id.in_(chunk)))
        if spent:
            self._set(deleted_through=max(self.deleted_through(), *spent.values()))

    def deleted_through(self) -> int:
        return self._number(info.c.deleted_through)

    def close(self) -> None:
        self._database.close()

    def _state(self, consumed: Any) -> Any:
        used_up = [(consumed >= self._max_reads, USED_UP)] if self._max_reads else []
        return sa.case((consumed == 0, UNREAD), *used_up, else_=REPLAYABLE)

    def _check_states(self) -> None:
        """What is used up depends on `max_reads`, and the last reader may have had another."""
        if not self._states_checked and self._number(info.c.max_reads) != self._max_reads:
            update = experiences.update().values(state=self._state(_e.consumed))
            self._connection.execute(update.where(_e.state.in_([REPLAYABLE, USED_UP])))
            self._set(max_reads=self._max_reads)
        self._states_checked = True

    def _number(self, column: sa.Column[int]) -> int:
        return int(self._connection.execute(sa.select(column)).scalar_one())

    def _set(self, **values: Any) -> None:
        self._connection.execute(info.update().values(values))

    def _count(self, table: sa.Table, *where: Any) -> int:
        return int(self._connection.execute(sa.select(sa.func.count()).select_from(table).where(*where)).scalar_one())

    def _insert(self, table: sa.Table, rows: list[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(table.insert(), rows)

    def _select_among(self, column: sa.Column[Any], values: Sequence[Any], *columns: Any) -> Iterator[Any]:
        for chunk in _chunks(values):
            yield from self._connection.execute(sa.select(*columns).where(column.in_(chunk))).all()


def _chunks(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))
