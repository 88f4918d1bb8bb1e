"""Where a template begins and ends the assistant's turn, and a turn as the model would write it."""

import json
import re
from functools import cached_property, lru_cache
from typing import NamedTuple

from hybridrl.data.chat.template import ANSWER, ARGUMENT, ASKED, CALL, REPLY, RESULT, SAID, THOUGHT, USER, ChatTemplate
from hybridrl.data.chat.thoughts import EMPTY_THOUGHT, PREFILL, framed, split_thought, without_thought
from hybridrl.data.messages import IMAGE, REASONING, Message, common_length

_TWO_CALLS = CALL | {"tool_calls": CALL["tool_calls"] * 2}


class End(NamedTuple):
    """Of one kind of turn."""

    token: str = ""  # The model stops with it.
    omitted: str = ""  # What the template leaves out at the end of such a turn, up to that token.


class Turns:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._sample = template, template.sample
        self._added = [token for token in template.tokenizer.get_added_vocab() if token.strip()]
        self.opening = lru_cache(maxsize=64)(self._opening)

    def _tags(self, text: str) -> list[re.Match[str]]:
        """The added tokens in a text, and what looks like one: a base model may have been given another's template."""
        present = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return list(re.finditer("|".join([*map(re.escape, present), r"<[^<>\s=]+>"]), text))

    def _leading_tags(self, text: str) -> list[str]:
        run: list[str] = []
        for tag in self._tags(text.lstrip()):
            if tag.start() == len("".join(run)):
                run.append(tag[0])
        return run

    @cached_property
    def shows_replies(self) -> bool:
        return SAID in self._sample(USER, REPLY)

    @cached_property
    def _tail(self) -> str:
        return self._sample(USER, REPLY).partition(SAID)[2]

    def gap(self, role: str) -> str:
        """Between a reply's text and that of the next message."""
        return self._sample(USER, REPLY, {"role": role, "content": RESULT}).partition(SAID)[2].partition(RESULT)[0]

    @cached_property
    def reply_end(self) -> End:
        if not self._tail.strip():  # As under GLM's template, where the model stops by opening the user's turn.
            token = "".join(self._leading_tags(self.gap("user"))[:1])
            return End(token, token)
        if not (run := self._leading_tags(self._tail)):
            return End()
        if self.template.tokenizer.eos_token in run:
            return End(self.template.tokenizer.eos_token)
        if (alone := self._sample(USER)) != self._sample(USER, prompt=True):
            return End(run[-1])
        # The next reply's opening is there unasked, and its tokens end nothing.
        after_user = self._leading_tags(alone.partition(ASKED)[2])[:1]
        return End(next((token for token in after_user if token in run), run[0]))

    @cached_property
    def _earlier_end(self) -> str:
        """gpt-oss's template, for one, writes another token once a turn is no longer the last."""
        gap = self.gap("user")
        return self.reply_end.token if self.reply_end.token in gap else "".join(self._leading_tags(gap)[:1])

    @cached_property
    def false_end(self) -> str:
        """That token, if it also stands within a turn, where generation cannot stop at it."""
        inside = self.written(REPLY | {REASONING: THOUGHT}).removesuffix(self.reply_end.token)
        return self._earlier_end if self._earlier_end in inside else ""

    @cached_property
    def _call_tail(self) -> str:
        return self._sample(USER, CALL).rpartition(ARGUMENT)[2] if self.template.call_form else ""

    @cached_property
    def call_end(self) -> End:
        tail, token = self._call_tail, self.reply_end.token
        if not self.template.call_form or not token or token in tail:
            return End(token)
        if token in (after_two := self._sample(USER, _TWO_CALLS).rpartition(ARGUMENT)[2]):
            # DeepSeek's first templates end a turn only after a second call.
            return End(token, after_two[: after_two.index(token) + len(token)].removeprefix(tail))
        if self.reply_end.omitted:
            gap = self._sample(USER, CALL, ANSWER).rpartition(ARGUMENT)[2].removeprefix(tail)
            token = next(iter(self._leading_tags(gap)), token)
            return End(token, token)
        return End(next((tag[0] for tag in self._tags(tail) if tag.end() == len(tail.rstrip())), token))

    @cached_property
    def stop_tokens(self) -> set[str]:
        return {self.reply_end.token, self.call_end.token} - {""}

    @cached_property
    def closers(self) -> set[str]:
        """Every token in which a turn may end."""
        return self.stop_tokens | {self._earlier_end} - {""}

    @cached_property
    def terminators(self) -> set[str]:
        """Those that only end a turn. The others may also open the next, so no stop token can stand in for them."""
        before_user = self._sample(USER).partition(ASKED)[0].rstrip()
        return {token for token in (self.reply_end.token, self._earlier_end) if not before_user.endswith(token)}

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._sample(USER, _TWO_CALLS).count(ARGUMENT) == 2

    @cached_property
    def misplaces_text(self) -> bool:
        """Whether the text of a turn with calls is left out for their sake, or put after their results."""
        form = self.template.call_form
        after_result = self._sample(USER, CALL | {"content": SAID}, ANSWER).partition(RESULT)[2]
        return bool(form and form.without_content) or SAID in after_result

    @cached_property
    def _call_tags(self) -> set[str]:
        def tags(message: Message) -> set[str]:
            return {tag[0] for tag in self._tags(self.written(message)) if tag[0] in self._added}

        return tags(CALL | {"tool_calls": [_without_arguments(CALL["tool_calls"][0])]}) - tags(REPLY) - self.closers

    def _opening(self, role: str, blank: str = "") -> str | None:
        """What follows the text of a message that ends in `blank`, up to where the model writes; None if it is lost."""
        text = self.template.sample_of(role, RESULT + blank)
        return text.partition(RESULT)[2] if RESULT in text else None

    def lead(self, role: str, blank: str = "") -> str:
        """The opening without what it writes of a thought."""
        return PREFILL.sub("", self.opening(role, blank) or "")

    @cached_property
    def header(self) -> str:
        """What opens the assistant's turn after a user's has ended."""
        lead = self.lead("user")
        return lead[
            max((lead.index(token) + len(token) for token in self.closers if token in lead), default=0) :
        ].lstrip()

    def end_of(self, text: str, message: Message, next_role: str | None = None) -> tuple[int, str]:
        """Where the turn that `text` begins with ends, and what the template has left out there.

        `text` goes on up to the next message's text.
        """
        if ends := [text.rindex(token) + len(token) for token in self.closers if token in text]:
            return max(ends), ""
        if "tool_calls" in message and self.call_end.omitted:
            last = [tag[0] for tag in self._tags(self._call_tail)][-1:]
            end = next((text.rindex(tag) + len(tag) for tag in last if tag in text), len(text))
            return end, self.call_end.omitted
        return len(text.removesuffix(self.gap(next_role) if next_role else self._tail)), self.reply_end.omitted

    def closing(self, text: str, message: Message) -> tuple[str, str, str]:
        """`text` follows the last data of a turn. Returns what closes that data, the turn's closer, and the rest.

        After a call the first is empty, since it is part of the call.
        """
        calls = "tool_calls" in message
        if calls and self.call_end.omitted:
            return "", self.call_end.token, text.removeprefix(self._call_tail).removeprefix(self.call_end.omitted)
        reach = len(self._call_tail if calls else self._tail) + max(map(len, self.closers), default=0) + 8
        if found := [(text.index(token), token) for token in self.closers if token in text[:reach]]:
            before, closer, rest = text.partition(min(found)[1])
            return "" if calls else before, closer, rest
        own = len(self._call_tail) - len(self._tail) if calls else 0
        return "", "", text[max(0, own) :]

    def written(self, message: Message, tools: object = None) -> str:
        """What the model would write after `lead` for this turn, as far as the template can say."""
        (thought, text), frame = split_thought(message), self.template.thought_frame
        apart = "tool_calls" in message and bool(text.strip()) and self.misplaces_text
        if not apart and (_holds_thought(turn := self._as_last(message, tools), message) or not frame):
            return turn
        rest = self._as_last(without_thought(message) | ({"content": ""} if apart else {}), tools)
        if not (thought and frame):
            return (message["content"] if apart else "") + rest
        return framed(message, frame) + (text if apart else "") + EMPTY_THOUGHT.sub("", rest)

    def _as_last(self, message: Message, tools: object) -> str:
        text = self.template.render([USER, message], tools=tools) if tools else self._sample(USER, message)
        text = text.partition(ASKED)[2]
        text = text[common_length(text, self.lead("user")) :]
        end, omitted = self.end_of(text, message)
        return text[:end] + omitted

    def lost(self, turn: str, message: Message) -> str | None:
        """Which part of a message its rendering lacks."""
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if len(names) > 1 and not self.takes_parallel_calls:
            return "calls after the first"
        if names and not all(part in turn for part in (*names, *self._call_tags)):
            return "tool calls"
        if not _holds_thought(turn, message):
            return "reasoning"
        return None if _holds_apart(turn, split_thought(message)[1], message) else "text"


@lru_cache(maxsize=16)
def turns_of(template: ChatTemplate) -> Turns:
    return Turns(template)


def holds(rendered: str, text: str) -> bool:
    """Templates take liberties with white space, and write images in their own way."""
    if text.strip() in rendered:
        return True
    squeezed = "".join(rendered.split())
    return all("".join(piece.split()) in squeezed for piece in text.split(IMAGE))


def _holds_apart(turn: str, part: str, message: Message) -> bool:
    """A short thought may stand in the text as well, and a short text among the arguments."""
    if not (part := part.strip()) or part not in turn:
        return holds(turn, part)
    values = (value for call in message.get("tool_calls", ()) for value in call["function"]["arguments"].values())
    plain = [value for value in values if isinstance(value, str) and json.dumps(part)[1:-1] == part and "'" not in part]
    return turn.count(part) >= sum(text.count(part) for text in (*split_thought(message), *plain))


def _holds_thought(turn: str, message: Message) -> bool:
    """After an empty thought it would be text."""
    thought = split_thought(message)[0]
    return not thought or (_holds_apart(turn, thought, message) and not EMPTY_THOUGHT.match(turn))


def _without_arguments(call: Message) -> Message:
    return call | {"function": call["function"] | {"arguments": {}}}
