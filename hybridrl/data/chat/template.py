"""A chat template, and messages in the form that it takes."""

import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from hybridrl.data.chat.thoughts import FRAMES, framed, split_thought, without_thought
from hybridrl.data.messages import IMAGE, REASONING, REASONING_KEYS, Message, tool_call

# The texts of the sample chats, which no template holds and none would escape.
ASKED, SAID, THOUGHT, ARGUMENT, RESULT = (f"Zq9{name}" for name in ("Asked", "Said", "Thought", "Argument", "Result"))
TOOL = "zq9_tool"
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call(TOOL, {"text": ARGUMENT})]}
_SYSTEM: Message = {"role": "system", "content": "Help."}
ANSWER: Message = {"role": "tool", "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]


class CallForm(NamedTuple):
    """How a template takes a turn with calls."""

    ids: str | None = None  # The only form of id that it accepts.
    arguments_as_text: bool = False
    without_content: bool = False  # It shows the calls only if the content is None.


_NINE_CHARACTERS = "call{number:05d}"
_CALL_FORMS = [
    CallForm(ids, as_text, without_content)
    for ids in (None, _NINE_CHARACTERS, "functions.{name}:{number}")  # Mistral's, and Kimi's, which holds the name.
    for without_content, as_text in itertools.product((False, True), repeat=2)
]


class ChatTemplate:
    """A tokenizer's template under one setting of its variables. `chat_template` finds the one that is in use."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self.tokenizer, self._variables = tokenizer, dict(variables)
        self._dropped_roles: dict[str, bool] = {}
        self.source = str(variables.get("chat_template") or tokenizer.chat_template or "")

    def render(self, messages: Sequence[Message], prompt: bool = False, images: bool = False, **more: Any) -> str:
        """With `prompt` it ends in the opening of a reply. With `images`, `<image>` in a text stands for one."""
        return self._apply(self.shown(messages, images), prompt, **more)

    def sample(self, *messages: Message, prompt: bool = False) -> str:
        """The rendering of a sample chat; empty if the template refuses it."""
        with suppress(ValueError):
            return self._try(*self._adapted(messages), parts=False, prompt=prompt)
        return ""

    def sample_of(self, role: str, text: str) -> str:
        """A prompt that ends in a message of this role."""
        before = {"user": [], "system": [], "tool": [USER, CALL if self.call_form else REPLY]}.get(role, [USER, REPLY])
        return self.sample(*before, {"role": role, "content": text}, prompt=True)

    def _drops(self, role: str) -> bool:
        """A template that refuses the role says so itself."""
        if role not in self._dropped_roles:
            system = _SYSTEM | {"content": RESULT}
            text = self.sample(system, USER) if role == "system" else self.sample_of(role, RESULT)
            self._dropped_roles[role] = bool(text) and RESULT not in text
        return self._dropped_roles[role]

    def shown(self, messages: Sequence[Message], images: bool = False) -> list[Message]:
        """The messages as `apply_chat_template` must get them."""
        shown = self._adapted(messages, images)
        for role in {message["role"] for message in messages if message["content"]} - {"user", "assistant"}:
            if self._drops(role):
                raise ValueError(f"the chat template leaves out messages of the role {role}.")
        return shown

    def _adapted(self, messages: Sequence[Message], images: bool = False) -> list[Message]:
        shown = [self._with_thought(m) if m["role"] == "assistant" else m for m in messages]
        if any("tool_calls" in message for message in shown):
            if self.call_form is None:
                raise ValueError("the chat template does not show tool calls, so they would be lost.")
            shown = _with_calls(shown, self.call_form)
        return [_in_parts(message, images) for message in shown] if images or self.needs_parts else shown

    def _apply(self, shown: list[Message], prompt: bool = False, **more: Any) -> str:
        options = self._variables | more | {"tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(shown, **options))

    def _try(self, *shown: Message, parts: bool | None = None, prompt: bool = False) -> str:
        parts, calls = self.needs_parts if parts is None else parts, any("tool_calls" in m for m in shown)
        # Some templates fail without tools, and some without a system message.
        for system, tools in itertools.product(([], [_SYSTEM]), [TOOLS] if calls else [None, TOOLS]):
            with suppress(Exception):  # A template can raise anything.
                chat = [_in_parts(m, False) if parts else m for m in (*system, *shown)]
                return self._apply(chat, prompt, tools=tools)
        return ""

    @cached_property
    def needs_parts(self) -> bool:
        """Whether it loses a message that is plain text, as SmolVLM's does."""
        return ASKED not in self._try(USER, parts=False) and ASKED in self._try(USER, parts=True)

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if it shows no calls."""
        chat = [USER, CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": "call_1_0"}]}]
        working = []
        for form in _CALL_FORMS:
            text = self._try(*_with_calls(chat, form)).rpartition(ASKED)[2]
            if TOOL in text and ARGUMENT in text:
                if repr({"text": ARGUMENT}) not in text:  # It pastes what it is given, so that should be JSON.
                    return form
                working.append(form)
        return working[0] if working else None

    @cached_property
    def thought_frame(self) -> tuple[str, str] | None:
        """The tags of a thought, if the template knows them."""
        return next((frame for end, frame in FRAMES.items() if end in self.source), None)

    @cached_property
    def _thought_key(self) -> str | None:
        turns = [REPLY, *(_with_calls([CALL], self.call_form) if self.call_form else [])]
        shows = (key for turn in turns for key in REASONING_KEYS if THOUGHT in self._try(USER, turn | {key: THOUGHT}))
        return next(shows, None)

    @property
    def reasons(self) -> bool:
        """Whether reasoning is something else to it than text."""
        return bool(self._thought_key or self.thought_frame)

    @cached_property
    def _reads_think_tags(self) -> bool:
        text = self._try(USER, REPLY | {"content": f"<think>{THOUGHT}</think>{SAID}"}).rpartition(ASKED)[2]
        return "</think>" in self.source and THOUGHT in text and text.count("</think>") == 1

    def _leaves_inline(self, message: Message) -> bool:
        """Whether a thought in a message's text is best left there."""
        if "</think>" not in self.source:
            return not message["content"].lstrip().startswith("<think>")
        return not self._thought_key or (self._reads_think_tags and "tool_calls" not in message)

    def _with_thought(self, message: Message) -> Message:
        if not isinstance(message["content"], str) or not (thought := split_thought(message)[0]):
            return message
        if REASONING not in message and self._leaves_inline(message):
            return message
        frame = self.thought_frame
        plain = without_thought(message)
        if self._thought_key:
            return plain | {self._thought_key: thought}
        if frame:
            return plain | {"content": framed(message, frame) + plain["content"]}
        return message


def chat_template(tokenizer: Any, kwargs: Mapping[str, Any] | None = None) -> ChatTemplate:
    """Of `apply_chat_template`'s arguments, the template and its variables count."""
    own = _parameters(type(tokenizer).apply_chat_template) - {"chat_template"}
    variables = {name: value for name, value in (kwargs or {}).items() if name not in own}
    return _cached(tokenizer, str(tokenizer.chat_template), _Variables(variables))


class _Variables(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@lru_cache
def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


@lru_cache(maxsize=16)
def _cached(tokenizer: Any, _: str, variables: _Variables) -> ChatTemplate:
    return ChatTemplate(tokenizer, variables)


def _with_calls(messages: Sequence[Message], form: CallForm) -> list[Message]:
    """Each call gets an id, and each result its call's id and name, since some templates cannot do without them."""
    shown, numbers = [], itertools.count()
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # The id that each was given, and the call as it is shown.
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call.get("id"), _shown_call(call, form, next(numbers))) for call in calls]
            message = message | {"tool_calls": [call for _, call in unanswered]}
            message |= {"content": None} if form.without_content else {}
        elif message["role"] == "tool" and unanswered:
            ids, names = [given for given, _ in unanswered], [call["function"]["name"] for _, call in unanswered]
            given, name = message.get("tool_call_id"), message.get("name")
            place = ids.index(given) if given and given in ids else names.index(name) if name in names else 0
            call = unanswered.pop(place)[1]
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        shown.append(message)
    return shown


def _shown_call(call: dict[str, Any], form: CallForm, number: int) -> dict[str, Any]:
    function = call["function"]
    if form.arguments_as_text:
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    given = call.get("id")
    kept = given and (form.ids is None or (form.ids == _NINE_CHARACTERS and len(str(given)) == 9))
    made = (form.ids or _NINE_CHARACTERS).format(name=function["name"], number=number)
    return call | {"id": given if kept else made, "function": function}


def _in_parts(message: Message, images: bool) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] if images and text else [text]
    parts = [{"type": "image"} if images and p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return message | {"content": parts}
