"""A call's arguments, in the types that its tool's schema gives them."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from hybridrl.agent.replies.calls import Untyped, literal

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def typed(arguments: Any, parameters: Any) -> dict[str, Any]:
    """A value that has none of its types stays as it is, for the tool to refuse."""
    arguments = literal(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")
    properties = _at(parameters, "properties")
    return {key: _converted(value, _types(_at(properties, key), parameters)) for key, value in arguments.items()}


def _at(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    if not isinstance(schema, Mapping) or depth > 8:
        return set()
    declared = schema.get("type")
    types = {str(name) for name in (declared if isinstance(declared, list) else [declared]) if name}
    types |= {_JSON_TYPES.get(type(choice), "string") for choice in schema.get("enum") or ()}
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key) or ()]
    if isinstance(reference := schema.get("$ref"), str):
        options.append(_at(_at(root, "$defs") or _at(root, "definitions"), reference.rpartition("/")[2]))
    return types.union(
        *(_types(option, root, depth + 1) for option in options), ["null"] * bool(schema.get("nullable"))
    )


def _fits(value: Any, types: set[str]) -> bool:
    kind = _JSON_TYPES.get(type(value), "string")
    return (kind in types or (kind == "integer" and "number" in types)) and (kind != "number" or math.isfinite(value))


def _converted(value: Any, types: set[str]) -> Any:
    if isinstance(value, Untyped) or (isinstance(value, str) and types and "string" not in types):
        with contextlib.suppress(ValueError):
            read = _converted(literal(value), types - {"string"})
            if not isinstance(read, str) and (_fits(read, types) or not types):
                return read
        return str(value)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if type(value) in (int, float) and "string" in types and not _fits(value, types):
        return json.dumps(value)
    return value
