"""The tables, and the view that people query."""

import math
import re
import uuid
from typing import Any

import sqlalchemy as sa

from hybridrl.algorithms.episodes import Episodes
from hybridrl.buffer.experience import SCORES
from hybridrl.buffer.store import ORDERINGS, StorageError
from hybridrl.protocol import DataProto

SCHEMA_VERSION = 1
_metadata = sa.MetaData()
_Id = sa.BigInteger().with_variant(sa.Integer, "sqlite")  # Only this type makes it SQLite's own row number.


def _table(name: str, primary_key: list[str], optional: tuple[str, ...] = (), /, **types: Any) -> sa.Table:
    columns = [sa.Column(key, kind, nullable=key in optional, autoincrement=False) for key, kind in types.items()]
    return sa.Table(f"buffer_{name}", _metadata, *columns, sa.PrimaryKeyConstraint(*primary_key))


# One row. `max_reads` is the limit by which the experiences' states were last worked out.
info = _table(
    "info",
    ["schema_version"],
    schema_version=sa.Integer,
    identity=sa.Text,
    last_id=sa.BigInteger,
    unread=sa.BigInteger,
    max_reads=sa.BigInteger,
    deleted_through=sa.BigInteger,
)
experiences = _table(
    "experiences",
    ["id"],
    id=_Id,
    key=sa.Text,
    batch=sa.BigInteger,
    version=sa.BigInteger,
    priority=sa.Double,
    consumed=sa.BigInteger,
    last_step=sa.BigInteger,
    state=sa.SmallInteger,
)
# Apart from the experiences, so that counting a read does not write them again.
payloads = _table("payloads", ["id"], id=_Id, payload=sa.LargeBinary)
texts = _table(
    "texts",
    ["id", "sample"],
    ("data_source", "prompt", "response", "reward"),
    id=_Id,
    sample=sa.Integer,
    data_source=sa.Text,
    prompt=sa.Text,
    response=sa.Text,
    reward=sa.Double,
)
reads = _table("reads", ["id", "step"], id=_Id, step=sa.BigInteger, receipt=sa.Text, position=sa.Integer)
notes = _table("notes", ["name"], name=sa.Text, value=sa.Text)

# An `Entry`'s fields, in order.
FIELDS = {
    field: experiences.c[{"order": "batch", "reads": "consumed"}.get(field, field)]
    for field in ("id", "key", "order", "version", "priority", "reads", "last_step")
}


def sort_keys(ordering: str) -> list[Any]:
    return [FIELDS[field[1:]].desc() if field[0] == "-" else FIELDS[field] for field in ORDERINGS[ordering]]


sa.Index("buffer_by_key", experiences.c.key, unique=True)
sa.Index("buffer_reads_by_step", reads.c.step)
for _ordering in ORDERINGS.keys() - {"latest"}:  # That is `earliest`, backwards.
    sa.Index(f"buffer_by_{_ordering}", experiences.c.state, *sort_keys(_ordering))

_VIEW = """
CREATE VIEW buffer_samples AS
SELECT e.key, t.sample, t.data_source, t.prompt, t.response, t.reward, e.consumed, e.priority, e.batch, e.version
FROM buffer_experiences e JOIN buffer_texts t ON t.id = e.id
"""


def prepare(connection: sa.Connection, name: str, max_reads: int) -> str:
    """Make the tables unless they are there. Gives the buffer's identity."""
    if not sa.inspect(connection).has_table(info.name):
        _metadata.create_all(connection, checkfirst=False)
        connection.exec_driver_sql(_VIEW)
        counts = {"last_id": 0, "unread": 0, "max_reads": max_reads, "deleted_through": 0}
        connection.execute(info.insert().values(schema_version=SCHEMA_VERSION, identity=uuid.uuid4().hex, **counts))
    if (version := connection.scalar(sa.select(info.c.schema_version))) != SCHEMA_VERSION:
        raise StorageError(f"Cannot use {name}: it has schema {version}; this release reads {SCHEMA_VERSION}. Upgrade.")
    return str(connection.scalar(sa.select(info.c.identity)))


def describe(rows: DataProto) -> list[dict[str, Any]]:
    """The rows of `texts`. They are for people; training reads the payload alone."""
    blank = [None] * len(rows)
    rewards = Episodes(rows).totals(SCORES).tolist() if SCORES in rows and len(rows) else blank
    columns = {"data_source": "data_source", "prompt": "raw_prompt", "response": "response_text"}
    held = {name: rows.non_tensor_batch.get(column, blank) for name, column in columns.items()}
    return [
        {"sample": i, "reward": None if reward is None or math.isnan(reward) else reward}
        | {name: None if values[i] is None else _storable(_text(values[i])) for name, values in held.items()}
        for i, reward in enumerate(rewards)
    ]


def _text(value: Any) -> str:
    match value:
        case [{"role": "user", "content": content}]:
            return _text(content)
        case {"role": role, "content": content}:
            return f"{role}: {_text(content)}"
        case {"type": kind}:
            return str(value.get("text") or f"<{kind}>")
        case [*parts]:
            return "\n".join(map(_text, parts))
    return "" if value is None else str(value)


def _storable(text: str) -> str:
    """A model can write what no database takes as text."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)
