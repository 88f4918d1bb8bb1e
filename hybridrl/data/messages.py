"""The shapes in which people store a prompt, brought to one: a list of chat messages."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

MAX_PROMPT_CHARACTERS = 4_000_000
IMAGE = "<image>"  # Stands for an image in a message's text.

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
WEIGHTS = ("weight", "loss_mask", "step_loss_mask")  # A turn with 0 under one of these is not trained on.

_ROLES = {"human": "user", "gpt": "assistant"}
# ShareGPT's and ms-swift's names for a call and its result, and OpenAI's older one.
_CALLERS, _RESULTS = ("function_call", "tool_call"), ("observation", "tool_response", "function")
_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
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
    messages = to_chat(prompt, slots)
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
        ("role" in item and bool(item.keys() & {"content", "tool_calls", "function_call", *REASONING_KEYS}))
        or {"from", "value"} <= item.keys()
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


def to_chat(items: Iterable[Any], slots: list[Any] | None = None) -> list[Message]:
    """Reasoning comes under `REASONING`, and calls under `tool_calls`, as `tool_call` makes them, if there are any."""
    chat: list[Message] = []
    for number, item in enumerate(items, 1):
        message = _to_message(item, number, slots)
        last: Message = chat[-1] if chat else {"role": None}
        if message["role"] in _CALLERS:
            message = _calling_turn(message, number)
            if last["role"] == "assistant":  # What was said with a call, and each further call, is a turn there.
                if any(last.get(key, 1) != message.get(key, 1) for key in WEIGHTS):
                    raise ValueError(f"message {number} is part of the turn before it, so it needs the same weight.")
                calls = [*last.get("tool_calls", ()), *message["tool_calls"]]
                message = message | chat.pop() | {"tool_calls": calls}
        elif message["role"] in _RESULTS and ("tool_calls" in last or last["role"] == "tool"):
            message["role"] = "tool"
        chat.append(message)
    return chat


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _calling_turn(message: Message, number: int) -> Message:
    text, thought = message["content"], {}
    if found := _THOUGHT_FIRST.match(text):
        text, thought = text[found.end() :], {REASONING: found[1].strip()}
    return message | thought | {"role": "assistant", "content": "", "tool_calls": _calls(text, number)}


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    value = _from_json(value, f"the tool calls of message {number}")
    return [_call(item, number) for item in (value if isinstance(value, list) else [value])]


def _call(item: Any, number: int) -> dict[str, Any]:
    item = _from_json(item, f"a tool call of message {number}")
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"a tool call of message {number} needs a 'name', got {reprlib.repr(item)}.")
    what = f"the arguments of {name} in message {number}"
    key = next((key for key in ARGUMENT_KEYS if function.get(key) is not None), None)
    if key is None and any(function[other] for other in function.keys() - {"name", "id", "type", "index"}):
        raise ValueError(f"{what} must stand under 'arguments', got {reprlib.repr(function)}.")
    arguments = _from_json(function.get(key) or {}, what)
    if not isinstance(arguments := {} if arguments is None else arguments, dict):
        raise ValueError(f"{what} must be an object, got {reprlib.repr(arguments)}.")
    return ({"id": item["id"]} if item.get("id") else {}) | tool_call(name, arguments)


def _from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} cannot be read as JSON ({error}): {reprlib.repr(value)}.") from None


def _to_message(item: Any, number: int, slots: list[Any] | None) -> Message:
    if not _is_message(item):
        raise ValueError(f"message {number} needs a 'role' and a 'content', got {reprlib.repr(item)}.")
    role_key, content_key = ("role", "content") if "role" in item else ("from", "value")
    role = item[role_key]
    if not isinstance(role, str) or not role.strip():
        raise ValueError(f"the role of message {number} must be a name such as 'user', got {reprlib.repr(role)}.")
    role = role.strip().lower()
    rest = {key: value for key, value in item.items() if key not in (role_key, content_key) and value is not None}
    content, thoughts = item.get(content_key), [rest.pop(key) for key in REASONING_KEYS if key in rest]
    if isinstance(content, list):  # As Mistral and Anthropic keep reasoning.
        thinking = [part for part in content if isinstance(part, dict) and part.get("type") == "thinking"]
        content = [part for part in content if part not in thinking]
        thoughts += [[part.get("thinking") or part.get("text") or "" for part in thinking]]
    if thought := _text(next(filter(None, thoughts), ""), number, None):
        rest[REASONING] = thought
    given = [rest.pop(key) for key in ("tool_calls", "function_call") if key in rest]
    if calls := [call for value in given if value not in ("", "null") for call in _calls(value, number)]:
        rest["tool_calls"] = calls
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


def common_length(*sequences: Sequence[Any]) -> int:
    """How many items all of them begin with."""
    differing = (i for i, (a, *rest) in enumerate(zip(*sequences, strict=False)) if any(a != b for b in rest))
    return next(differing, min(map(len, sequences)))
