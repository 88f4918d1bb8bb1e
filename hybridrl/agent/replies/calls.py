"""The syntaxes of tool calls. Each reader takes their text, and gives names and arguments or raises ValueError."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from hybridrl.data.messages import ARGUMENT_KEYS

Calls = Iterator[tuple[str, Any]]
CallReader = Callable[[str], Calls]

NAME = r"[\w.:/-]{1,128}"
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks in strings as they are.
_GEMMA_QUOTE = '<|"|>'


class Untyped(str):
    """A value in a syntax that writes the number 1 and the text "1" alike."""


def literal(text: str) -> Any:
    """JSON, or what Python prints, which is how templates write a value that they do not convert."""
    try:
        return _JSON.decode(text.strip())
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError(f"{text[:40]!r} is no value") from error


def _expect(pattern: str, text: str, at: int, what: str) -> re.Match[str]:
    if not (found := re.compile(rf"\s*(?:{pattern})\s*", re.DOTALL).match(text, at)):
        raise ValueError(f"expected {what} at {text[at : at + 40]!r}")
    return found


def json_objects(text: str) -> Calls:
    """Objects that each hold a name and arguments, alone, in a row or in a list."""
    at = _expect("", text, 0, "").end()
    while at < len(text):
        value, at = _JSON.raw_decode(text, at)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("it has no name")
            yield call["name"], next((call[key] for key in ARGUMENT_KEYS if key in call), None)
        at = _expect("[;,]?", text, at, "").end()


def named_json(head: str, tail: str = "") -> CallReader:
    """The pattern `head` holds the name in its group, and `tail` follows the arguments."""

    def read(text: str) -> Calls:
        at = 0
        while text[at:].strip():
            named = _expect(head, text, at, "a tool's name")
            arguments, at = _JSON.raw_decode(text, named.end())
            at = _expect(tail, text, at, "the end of the call").end()
            yield named[1], arguments

    return read


def tagged(head: str, key: str, value_end: str, tail: str) -> CallReader:
    """Patterns: `head` with the name as its group, `key` with the argument's and perhaps `string`, and two ends."""

    def read(text: str) -> Calls:
        # A value may hold its own closing tag, so that counts only before the next argument or the call's end.
        following = re.sub(r"\(\?P<\w+>", "(", f"{key}|{tail}")
        argument = re.compile(rf"{key}(?P<value>.*?){value_end}\s*(?={following})", re.DOTALL)
        at = 0
        while text[at:].strip():
            named = _expect(head, text, at, "a tool's name")
            at, arguments = named.end(), {}
            while found := argument.match(text, at):
                if re.search(key, found["value"]):
                    raise ValueError(f"the argument {found[1]} is not closed")
                is_string = found.groupdict().get("string")
                convert: Any = {"true": str, "false": literal, None: Untyped}[is_string]
                at, arguments[found[1].strip()] = found.end(), convert(found["value"])
            at = _expect(tail, text, at, "an argument or the end of the call").end()
            yield named[1], arguments

    return read


def pythonic(escapes: bool = True) -> CallReader:
    """`name(key=value)`, in a list or a line each. Python's parser would refuse JSON's `true`, or the key `from`."""
    key = r"([\w-]+)\s*="
    value_end = re.compile(rf"\s*(?:,\s*(?={key})|,?\s*(?=\)\s*(?:\Z|,?\s*\]\s*\Z|,?\s*{NAME}\()))")

    def value(text: str, at: int) -> tuple[Any, int]:
        for end in value_end.finditer(text, at):
            written = text[at : end.start()]
            quoted = len(written) > 1 and written[0] == written[-1] and written[0] in "'\""
            if quoted and not escapes:
                return written[1:-1], end.end()
            with contextlib.suppress(ValueError):
                return literal(written.replace("\n", "\\n") if quoted else written), end.end()
        raise ValueError(f"expected a value at {text[at : at + 40]!r}")

    def read(text: str) -> Calls:
        at = _expect(r"\[?", text, 0, "").end()
        while text[at:].strip() not in ("", "]"):
            named = _expect(rf"({NAME})\(", text, at, "a tool's name")
            at, arguments = named.end(), {}
            while not text.startswith(")", at):
                found = _expect(key, text, at, "a keyword argument")
                arguments[found[1]], at = value(text, found.end())
            at = _expect(r"\)\s*,?", text, at, "").end()
            yield named[1], arguments

    return read


def gemma(text: str) -> Calls:
    """JSON with bare keys, whose strings stand unescaped between tokens."""
    named = _expect(rf"call:({NAME})(?=\s*\{{)", text, 0, "a tool's name")
    pieces = text[named.end() :].split(_GEMMA_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    keyed = (re.sub(r'(?<=[{,])\s*([^{}\[\],:"]+?)\s*:', lambda m: f"{json.dumps(m[1])}:", p) for p in pieces[::2])
    pieces[::2] = [re.sub(r"(?<=[:,\[])\s*None\b", "null", piece) for piece in keyed]
    yield named[1], _JSON.decode("".join(pieces))
