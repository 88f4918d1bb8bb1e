"""A row's values as they were meant, whatever its format did to them."""

import ast
import contextlib
import json
import math
import reprlib
from collections.abc import Container, Iterable
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from hybridrl.data.errors import DataError, column_error
from hybridrl.data.layout import fold
from hybridrl.data.messages import MAX_PROMPT_CHARACTERS
from hybridrl.errors import did_you_mean

MAX_DEPTH = 64


def without_nulls(record: dict[str, Any], origin: str) -> dict[str, Any]:
    """The columns that have a value. A null inside a value is part of it."""
    return {name: _clean(value, origin, name, 1) for name, value in record.items() if not _is_null(value)}


def without_null_keys(value: Any, but: Container[str] = ()) -> Any:
    """For where a null only fills the place of a key that other rows have. What lies under the keys `but` stays."""
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key in but else without_null_keys(item, but) for key, item in kept}
    return [without_null_keys(item, but) for item in value] if isinstance(value, list) else value


def nested(columns: dict[str, Any], origin: str, but: Container[str] = ()) -> dict[str, Any]:
    """Undo pandas' flattening of verl's layout, as in `reward_model.ground_truth`. What is nested already counts first.

    `but` holds the columns that a setting names as they stand.
    """
    result, trees = dict(columns), dict[str, Any]()
    for name in [name for name in columns if "." in str(name) and name not in but]:
        outer, *path = str(name).split(".")
        if (outer := fold(outer)) not in ("reward_model", "extra_info"):
            continue
        if isinstance(value := result.pop(name), str) and not value:
            continue
        if outer not in trees:
            trees[outer] = _clean(structure(columns, origin, outer, dict), origin, outer, 1)  # A copy.
        if outer == "reward_model" and fold(path[0]) == "ground_truth":
            path[0] = "ground_truth"
        place = trees[outer]
        for key in path[:-1]:
            if not isinstance(place := place.setdefault(key, {}), dict):
                raise column_error(origin, name, f"another column gives {key!r} the value {reprlib.repr(place)}.")
        if place.get(path[-1]) is None:
            place[path[-1]] = value
    return result | without_nulls(trees, origin)  # That also checks their depth.


def missing(columns: Iterable[Any], origin: str, name: str, setting: str) -> DataError:
    names = [str(column) for column in columns]
    has = f"The row has: {', '.join(names) or 'nothing'}.{did_you_mean(name, names)}"
    return column_error(origin, name, f"missing or null. {has} {setting} names the column.")


def simple(value: Any) -> Any:
    """A database's own types as text, which a buffer or a log can hold."""
    return str(value) if isinstance(value, Decimal | date | time | UUID) else value


def parsed(value: Any) -> Any:
    """What `json.dumps` or `str` made this text from. Any other value as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        if value.lstrip().startswith(("{", "[")) and len(value) <= MAX_PROMPT_CHARACTERS:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' null.


def _clean(value: Any, origin: str, column: str, depth: int) -> Any:
    """A copy of limited depth, without the keys that hold NaN."""
    if not isinstance(value, dict | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise column_error(origin, column, f"values may be nested {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is None or not _is_null(item))
        return {key: _clean(item, origin, column, depth + 1) for key, item in items}
    return [_clean(item, origin, column, depth + 1) for item in value]


def structure(columns: dict[str, Any], origin: str, name: str, kind: type) -> Any:
    """An optional dictionary or list. JSON text counts, since that is how parquet holds rows of differing types."""
    value = columns.get(name, "")
    if isinstance(value, str):
        value = parsed(value) if value.strip() else None
        value = kind() if value is None else _clean(value, origin, name, 1)
    if not isinstance(value, kind):
        raise column_error(origin, name, f"expected a {kind.__name__}, got {reprlib.repr(value)}.")
    return value
