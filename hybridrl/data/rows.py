"""What the columns of a row mean."""

import json
import math
import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hybridrl.data.errors import DataError, column_error
from hybridrl.data.images import RowImage, read_images
from hybridrl.data.messages import Message, to_messages
from hybridrl.data.processor import FAMILIES
from hybridrl.errors import did_you_mean

if TYPE_CHECKING:
    from hybridrl.config.data import DataConfig

MAX_DEPTH = 64
UNKNOWN_SOURCE = "unknown"


@dataclass(frozen=True)
class Row:
    origin: str
    columns: dict[str, Any]
    messages: list[Message]
    tools: list[dict] | None
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    images: list[RowImage] = field(default_factory=list)


def parse_row(raw: Any, origin: str, config: "DataConfig", with_images: bool = False) -> Row:
    if not isinstance(raw, dict):
        raise DataError(f"{origin}: a row must be an object with named columns, got {reprlib.repr(raw)}.")
    columns = {name: _clean(value, origin, name, 1) for name, value in raw.items() if not _is_null(value)}
    for name in ("videos", "audios"):
        if columns.get(name):
            raise column_error(origin, name, "only text and images are supported.")
    if columns.get(config.image_key) and not with_images:
        problem = f"only text prompts suit this model. These kinds take images: {', '.join(FAMILIES)}."
        raise column_error(origin, config.image_key, problem)
    slots: list[Any] = []
    messages, images = _messages(columns, origin, config.prompt_key, slots if with_images else None), []
    if with_images:  # The columns are kept in memory, so they lose the images.
        images = read_images(slots, columns.pop(config.image_key, None), origin, config.prompt_key, config.image_key)
        columns |= {config.prompt_key: messages} if any(slots) else {}
    return Row(
        origin=origin,
        columns=columns,
        messages=messages,
        tools=_tools(columns, origin),
        data_source=_data_source(columns, origin, config.reward_fn_key),
        ground_truth=_ground_truth(columns, origin),
        extra_info=_structure(columns, origin, "extra_info", dict),
        images=images,
    )


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' null.


def _clean(value: Any, origin: str, column: str, depth: int) -> Any:
    """Drop null keys: Arrow gives every row the keys of all rows, and a template or a scorer would see them."""
    if not isinstance(value, dict | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise column_error(origin, column, f"values may be nested {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        return {key: _clean(item, origin, column, depth + 1) for key, item in value.items() if not _is_null(item)}
    return [_clean(item, origin, column, depth + 1) for item in value]


def _missing(columns: dict[str, Any], origin: str, name: str, setting: str) -> DataError:
    names = [str(column) for column in columns]
    return column_error(
        origin,
        name,
        f"missing or null. The row has: {', '.join(names) or 'nothing'}.{did_you_mean(name, names)} "
        f"{setting} names the column.",
    )


def _messages(columns: dict[str, Any], origin: str, key: str, slots: list[Any] | None) -> list[Message]:
    if key not in columns:
        raise _missing(columns, origin, key, "data.prompt_key")
    try:
        return to_messages(columns[key], slots)
    except ValueError as error:
        raise column_error(origin, key, str(error)) from error


def _data_source(columns: dict[str, Any], origin: str, key: str) -> str:
    if key not in columns and key != "data_source":  # The user named this column, so it is not optional.
        raise _missing(columns, origin, key, "data.reward_fn_key")
    source = columns.get(key, "")
    if not isinstance(source, str | int):
        raise column_error(origin, key, f"expected a name, got {reprlib.repr(source)}.")
    return str(source).strip() or UNKNOWN_SOURCE


def _ground_truth(columns: dict[str, Any], origin: str) -> Any:
    return _structure(columns, origin, "reward_model", dict).get("ground_truth")


def _tools(columns: dict[str, Any], origin: str) -> list[dict] | None:
    tools = _structure(columns, origin, "tools", list)
    if not all(isinstance(tool, dict) for tool in tools):
        raise column_error(origin, "tools", f"expected a list of JSON schemas, got {reprlib.repr(tools)}.")
    return tools or None


def _structure(columns: dict[str, Any], origin: str, name: str, kind: type) -> Any:
    """An optional dictionary or list. JSON text counts, since that is how parquet holds rows of differing types."""
    value = columns.get(name, "")
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            raise column_error(origin, name, f"expected a {kind.__name__}, got {reprlib.repr(value)}.") from error
        value = kind() if value is None else _clean(value, origin, name, 1)
    if not isinstance(value, kind):
        raise column_error(origin, name, f"expected a {kind.__name__}, got {reprlib.repr(value)}.")
    return value
