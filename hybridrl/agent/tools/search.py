"""Search over a local corpus, ranked by BM25 in SQLite's full-text index."""

import functools
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any

from hybridrl.agent.tools.functions import FunctionTool
from hybridrl.data.errors import column_error, locate
from hybridrl.data.readers import check_files, read_rows

_TEXT_COLUMNS = ("text", "contents", "content", "passage")
_MAX_WORDS = 64


class _Index:
    def __init__(self, file: str) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect("", check_same_thread=False)  # A temporary file, so the corpus need not fit memory.
        self._db.execute("CREATE VIRTUAL TABLE corpus USING fts5(passage, tokenize='porter unicode61')")
        with self._db:
            self._db.executemany("INSERT INTO corpus VALUES (?)", _passages(file))

    def search(self, query: str, count: int) -> list[str]:
        # Each word is quoted, so that none is taken for an operator.
        if not (words := " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:_MAX_WORDS])):
            return []
        with self._lock:
            sql = "SELECT passage FROM corpus WHERE corpus MATCH ? ORDER BY rank, rowid LIMIT ?"
            return [passage for (passage,) in self._db.execute(sql, (words, count))]


def _passages(file: str) -> Iterator[tuple[str]]:
    for number, row in read_rows(file):
        columns = {str(name).lower(): value for name, value in row.items()} if isinstance(row, dict) else {}
        if not isinstance(text := next(filter(None, map(columns.get, _TEXT_COLUMNS)), None), str):
            raise column_error(locate(file, number), "text", f"expected text in one of {', '.join(_TEXT_COLUMNS)}.")
        yield (f"{columns['title']}: {text}" if columns.get("title") else text,)


@functools.lru_cache(maxsize=4)
def _index(file: str, modified: int) -> _Index:
    return _Index(file)


class SearchTool(FunctionTool):
    """`config` has `corpus`, a data file with a text column and perhaps a title, and `top_k`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        if not config.get("corpus"):
            raise ValueError("its config needs a corpus")
        if not str(top_k := config.get("top_k", 3)).isdecimal() or not (count := int(top_k)):
            raise ValueError(f"top_k takes a whole number from 1, not {top_k!r}")
        check_files([file := os.path.expanduser(config["corpus"])], "corpus")
        index = _index(file, os.stat(file).st_mtime_ns)

        def search(query: str) -> str:
            """Search the documents for passages about a query."""
            found = index.search(query, count)
            return "\n".join(f"[{i}] {passage}" for i, passage in enumerate(found, 1)) or "Nothing was found."

        super().__init__(search, schema=tool_schema)
