"""A model's format, found by reading back a call that its template has written, and its replies from their tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from hybridrl.agent.replies.formats import NO_CALLS, TOOL_FORMATS, Syntax, ToolFormat
from hybridrl.agent.replies.reading import ParsedReply, Reading, ToolCall, Tools
from hybridrl.data.chat.template import THOUGHT, TOOL, ChatTemplate, chat_template
from hybridrl.data.chat.turns import turns_of
from hybridrl.data.messages import REASONING, tool_call
from hybridrl.errors import ConfigError, did_you_mean

_KEY = "actor_rollout_ref.rollout.multi_turn.format"
_PLAIN = {"city": "Paris", "days": 3}
_AWKWARD = _PLAIN | {"note": "a \"b\" 'c' \\n\nd", "zip": "75001", "more": {"list": [True, None]}}
_TYPES = {"city": "string", "days": "integer", "note": "string", "zip": "string", "more": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "Any."} for name, kind in _TYPES.items()},
    "required": list(_PLAIN),
}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
_PROMPT_END = 32  # Tokens, among which a generation prompt opens a thought.


def parse_reply(
    tokenizer: Any, token_ids: Sequence[int], tools: Tools = None, prompt_ids: Sequence[int] | None = None
) -> ParsedReply:
    """A reply's `text`, `reasoning` and `tool_calls`, in the format that the tokenizer's chat template writes.

    Args:
        tools: Their schemas, which give the arguments their types.
        prompt_ids: They tell whether the reply begins inside a thought. Without them, it does if it closes one that it
            has not opened.

    Raises:
        ConfigError: There are `tools`, and no known format reads back the template's calls.
    """
    reader = _reader(chat_template(tokenizer), tuple(TOOL_FORMATS.list_available()))
    if tools:
        reader.require_calls()
    return reader.read(list(map(int, token_ids)), tools, None if prompt_ids is None else list(map(int, prompt_ids)))


@lru_cache(maxsize=16)
def _reader(template: ChatTemplate, _: tuple[str, ...]) -> "ReplyReader":
    return ReplyReader(template)


class ReplyReader:
    def __init__(self, template: ChatTemplate, name: str | None = None) -> None:
        """`name` is that of a format. Unset, the template decides."""
        if name and name not in TOOL_FORMATS:
            known = TOOL_FORMATS.list_available()
            raise ConfigError(
                f"{_KEY}: no format is named {name}.{did_you_mean(name, known)} There are: {', '.join(known)}."
            )
        self._template, self._turns, self._tokenizer, self._name = (
            template,
            turns_of(template),
            template.tokenizer,
            name,
        )
        self._form, self._problem = self._choose()
        self._stops = self._turns.stop_tokens | {self._tokenizer.eos_token or "\0"}

    def require_calls(self) -> None:
        """Raise unless the model can call tools and see their results."""
        if self._problem:
            raise ConfigError(self._problem)

    def _choose(self) -> tuple[ToolFormat, str | None]:
        named = TOOL_FORMATS.get(self._name) if self._name else None
        replace_it = "set actor_rollout_ref.model.custom_chat_template"
        hidden = (
            None if self._turns.opening("tool") else f"The chat template does not show a tool's result: {replace_it}."
        )
        if not self._template.call_form:
            unknown = (
                f"The chat template does not show tool calls, so the model's format is unknown. Either {replace_it}, "
                f"or if the model knows a format from its prompts or its training, name it: {_KEY}=hermes, for one."
            )
            return named or NO_CALLS, hidden if named else unknown
        formats = {name: TOOL_FORMATS.get(name) for name in TOOL_FORMATS.list_available()}
        candidates = dict(sorted(formats.items(), key=lambda item: not isinstance(item[1], Syntax)))
        if shipped := getattr(self._tokenizer, "response_template", None):
            candidates["the tokenizer's"] = shipped
        samples = list(self._samples())
        if named and any(self._reads(named, *sample) for sample in samples):
            return named, hidden
        found = next(
            (name for sample in samples for name, form in candidates.items() if self._reads(form, *sample)), None
        )
        if found and not named:
            return candidates[found], hidden
        written = (
            f"The chat template writes a call as {samples[-1][0]!r}" if samples else "The chat template fails on a call"
        )
        if named:
            advice = f"Unset it, and the format is {found}." if found else "No other format does either."
            return named, f"{written}, which {_KEY}={self._name} does not read. {advice}"
        return NO_CALLS, f"{written}, which no known format reads. Use register_tool_format, or {replace_it}."

    def _samples(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """A turn's text, and its call's arguments. The hardest is first, which tells similar formats apart."""
        for arguments, thought in ((_AWKWARD, THOUGHT), (_PLAIN, THOUGHT), (_AWKWARD, ""), (_PLAIN, "")):
            turn = {"role": "assistant", "content": "", "tool_calls": [tool_call(TOOL, arguments)]}
            try:
                yield self._turns.written(turn | ({REASONING: thought} if thought else {}), _TOOLS), arguments
            except Exception:  # A template can raise anything.
                continue

    def _reads(self, form: ToolFormat, written: str, arguments: dict[str, Any]) -> bool:
        built_in = isinstance(form, Syntax)
        reading = Reading(form, _TOOLS)
        reading.feed(written.removesuffix(self._turns.call_end.token) if built_in else written)
        reply = reading.finish()
        return reply.tool_calls == [ToolCall(TOOL, arguments)] and (THOUGHT in written) == (THOUGHT in reply.reasoning)

    @cached_property
    def control(self) -> dict[int, str]:
        """The tokens that shape a conversation. Some tokenizers count the tags of calls and thoughts as special too."""
        added = self._tokenizer.added_tokens_decoder.items()
        special = {i: t.content for i, t in added if t.special and not re.search("(?i)tool|think", t.content)}
        return special | {i: token.content for i, token in added if token.content in self._stops}

    @cached_property
    def _dropped(self) -> set[int]:
        """Those that mean nothing to the format. One that is built in has no use for the stop token."""
        if not isinstance(self._form, Syntax):
            patterns = repr(self._form).replace("\\", "")
            return {i for i, token in self.control.items() if token not in patterns}
        patterns = repr([self._form.template(True, True), self._form.tokens]).replace("\\", "")
        patterns += "".join(written for written, _ in self._samples()) if self._template.call_form else ""
        return {i for i, token in self.control.items() if token not in patterns or token in self._stops}

    def decode(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._dropped]
        return str(self._tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def text(self, ids: Sequence[int]) -> str:
        """All that the model wrote, in its own format, without the token that ends it."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.control else ids)

    def begin(self, tools: Tools, prompt_ids: Sequence[int], **options: Any) -> Reading:
        """`options` are those of `Reading`."""
        if not isinstance(self._form, Syntax):
            return Reading(self._form, tools, self._tokenizer.decode(prompt_ids), **options)
        end, opening = self._tokenizer.decode(prompt_ids[-_PROMPT_END:]), self._form.thought[0]
        return Reading(self._form, tools, opening if end.rstrip().endswith(opening) else "", **options)

    def read(
        self, ids: Sequence[int], tools: Tools, prompt_ids: Sequence[int] | None, cut: bool = False, **options: Any
    ) -> ParsedReply:
        text, reading = self.decode(ids), self.begin(tools, prompt_ids or [], **options)
        for stop in self._stops if isinstance(self._form, Syntax) else ():  # The tokenizer may lack it as a token.
            text = text.rstrip().removesuffix(stop)
        if isinstance(self._form, Syntax) and not self._form.header:
            opening, end = self._form.thought
            if prompt_ids is None and end in text and opening not in text.partition(end)[0]:
                text = opening + text
            elif text.lstrip().startswith(opening):  # Whether or not the prompt has opened it too.
                reading = Reading(self._form, tools, **options)
        reading.feed(text)
        reply = reading.finish(cut)
        if cut or reply.text or reply.tool_calls or not isinstance(self._form, Syntax) or self._form.thought[1] in text:
            return reply
        # A model may go from its thought to a call with no tag between. A call that ends its turn is no draft.
        again = Reading(self._form, tools, **options)
        again.feed(reply.reasoning)
        found = again.finish()
        whole = found.tool_calls and not any(call.error for call in found.tool_calls)
        return (
            replace(found, text="", reasoning=found.text) if whole and reply.reasoning.startswith(found.text) else reply
        )


class ReplyStream:
    """A reply's reasoning and text so far, from its tokens as they come."""

    def __init__(self, reader: ReplyReader, reading: Reading) -> None:
        self._reader, self.reading = reader, reading
        self._before: list[int] = []  # A token's text can depend on what precedes it.
        self._waiting: list[int] = []

    def add(self, ids: Sequence[int]) -> None:
        self._waiting += ids
        known, text = self._reader.decode(self._before), self._reader.decode(self._before + self._waiting)
        if len(text) > len(known) and not text.endswith("\ufffd"):  # A character may take several tokens.
            self.reading.feed(text[len(known) :])
            self._before, self._waiting = self._waiting, []
