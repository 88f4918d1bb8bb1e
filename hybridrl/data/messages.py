"""The shapes in which people store a prompt, brought to one: a list of chat messages."""

import ast
import json
import re
import reprlib
from typing import Any

MAX_PROMPT_CHARACTERS = 4_000_000
IMAGE = "<image>"  # Stands for an image in a message's text.

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant"}
_ASKERS, _ANSWERERS = ("user", "human"), ("assistant", "gpt", "bot")
_SERIALISED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_NO_COMMA = re.compile(r"(?<=\})\s+(?=\{'(?:role|content|from)': )")  # NumPy prints none, so pandas' CSV has none.


def to_messages(prompt: Any, slots: list[Any] | None = None) -> list[Message]:
    """Raises ValueError with the reason when `prompt` has no shape that is known.

    Images are allowed if there are `slots`, which gets an entry for each: its part, or None for one in the text.
    """
    if isinstance(prompt, str):
        prompt = _deserialise(prompt) or [prompt]
    elif isinstance(prompt, dict):
        prompt = _unwrap(prompt)
    if not isinstance(prompt, list):
        raise ValueError(f"expected text or a list of messages, got {reprlib.repr(prompt)}.")
    if len(prompt) == 1 and isinstance(prompt[0], str):
        prompt = [{"role": "user", "content": prompt[0]}]
    prompt = from_pairs(prompt) or prompt
    messages = [to_message(item, number, slots) for number, item in enumerate(prompt, 1)]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is empty.")
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"a prompt may hold {MAX_PROMPT_CHARACTERS:,} characters.")
    return messages


def from_pairs(turns: list[Any]) -> list[Message] | None:
    """A chat kept as what was said and what was answered, in lists or dictionaries. The last answer may be missing."""
    messages = []
    for turn in turns:
        if isinstance(turn, dict) and turn.keys() & _ASKERS and turn.keys() <= {*_ASKERS, *_ANSWERERS}:
            turn = [next((turn[name] for name in names if name in turn), None) for names in (_ASKERS, _ANSWERERS)]
        if not (isinstance(turn, list) and len(turn) in (1, 2) and isinstance(turn[0], str)):
            return None
        messages.append({"role": "user", "content": turn[0]})
        if turn[1:] not in ([], [None], [""]):
            messages.append({"role": "assistant", "content": turn[1]})
    return messages


def _deserialise(text: str) -> list | None:
    """Messages that went through `json.dumps` or `str`. Any other text, JSON included, is a prompt as it stands."""
    if len(text) > MAX_PROMPT_CHARACTERS or not _SERIALISED.match(text):
        return None
    for parse in (json.loads, ast.literal_eval, _parse_array):
        try:
            items = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list) and all(_is_message(item) for item in items):
            return items
    return None


def _parse_array(text: str) -> Any:
    return ast.literal_eval(_NO_COMMA.sub(", ", text))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and (
        {"role", "content"} <= item.keys() or {"role", "tool_calls"} <= item.keys() or {"from", "value"} <= item.keys()
    )


def _unwrap(prompt: dict) -> Any:
    if prompt.keys() == {"messages"}:
        return prompt["messages"]
    if prompt and all(isinstance(column, list) for column in prompt.values()):
        # How the `datasets` library stores a Sequence of dictionaries.
        if len({len(column) for column in prompt.values()}) > 1:
            raise ValueError(f"the lists under {', '.join(prompt)} differ in length.")
        return [dict(zip(prompt, values, strict=True)) for values in zip(*prompt.values(), strict=True)]
    return [prompt]


def to_message(item: Any, number: int, slots: list[Any] | None = None) -> Message:
    if not _is_message(item):
        raise ValueError(f"message {number} needs a 'role' and a 'content', got {reprlib.repr(item)}.")
    role_key, content_key = ("role", "content") if "role" in item else ("from", "value")
    role = item[role_key]
    if not isinstance(role, str) or not role.strip():
        raise ValueError(f"the role of message {number} must be a name such as 'user', got {reprlib.repr(role)}.")
    role = role.strip().lower()
    rest = {key: value for key, value in item.items() if key not in (role_key, content_key) and value is not None}
    content = item.get(content_key)
    return {"role": _ROLES.get(role, role), "content": "" if content is None else _text(content, number, slots), **rest}


def _text(content: Any, number: int, slots: list[Any] | None) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [p.get("text") if isinstance(p, dict) and p.get("type", "text") == "text" else p for p in parts]
    for i, (part, text) in enumerate(zip(parts, texts, strict=True)):
        if slots is not None and isinstance(part, dict) and part.get("type") in ("image", "image_url"):
            texts[i] = IMAGE
            slots.append(part)
        elif not isinstance(text, str):
            raise ValueError(f"the content of message {number} must be text, got {reprlib.repr(part)}.")
        elif slots is not None:
            slots += [None] * text.count(IMAGE)
    return "".join(map(str, texts))
