"""Tool calls in the Hermes style: JSON between `<tool_call>` and `</tool_call>`."""

import json
from dataclasses import dataclass, field
from typing import Any

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FORM = 'write it as <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # What to tell the model, if the call cannot be read.


def parse_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text without its well-formed calls, and all calls in order."""
    content, calls = "", []
    while _OPEN in text:
        before, _, rest = text.partition(_OPEN)
        try:
            # Read as JSON first, since an argument may itself hold the closing tag.
            value, end = json.JSONDecoder(strict=False).raw_decode(body := rest.lstrip())
            if (after := body[end:].lstrip()) and not after.startswith(_CLOSE):
                raise ValueError("text follows the JSON")
            calls.append(_call(value))
            content, text = content + before, after.removeprefix(_CLOSE)
        except (ValueError, RecursionError) as error:
            calls.append(ToolCall(error=f"The tool call cannot be read ({error}): {_FORM}."))
            broken, closed, text = rest.partition(_CLOSE)
            content += before + _OPEN + broken + closed
    return content + text, calls


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("it has no name")
    arguments = value.get("arguments", value.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")
    return ToolCall(value["name"], arguments)
