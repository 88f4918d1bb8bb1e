"""The chat templates that TRL ships, on a byte tokenizer that knows their tags as tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

from tests.tiny import tiny_tokenizer

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja")) if FOLDER else []
needs_trl = pytest.mark.skipif(not NAMES, reason="TRL, whose templates these are, is not installed.")

_BARRED = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
_WORDS = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls)>"


@functools.cache
def tokenizer_for(name, words_are_special=False):
    """Its end token is one that no template spells out, so the end of a turn must be found in the template."""
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    add_tags(tokenizer, source, words_are_special)
    return tokenizer


def add_tags(tokenizer, source, words_are_special=False):
    tokenizer.add_tokens(sorted(set(re.findall(_BARRED, source))), special_tokens=True)
    tokenizer.add_tokens(sorted({"<think>", *re.findall(_WORDS, source)}), special_tokens=words_are_special)


def schema(name, **types):
    properties = {key: {"type": kind, "description": "Any."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name, id="abcdefgh1", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
