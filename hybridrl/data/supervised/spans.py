"""A chat as the template renders it, with whatever that drops of a trained turn put back, and where those turns lie."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hybridrl.data.chat.template import ChatTemplate
from hybridrl.data.chat.thoughts import split_thought, without_thought
from hybridrl.data.chat.turns import Turns, turns_of
from hybridrl.data.errors import DataError
from hybridrl.data.messages import WEIGHTS, Message, common_length

_MARK = re.compile(r"Zq9(Begin|End)(\d+)Z")

Span = tuple[int, int]


class RenderedChat(NamedTuple):
    text: str
    trained: list[Span]
    reach: list[Span]  # The turns, with what a prompt would write of their thoughts and the white space after them.
    as_rendered: bool  # Nothing was put back, and no turn is left out.


def is_trained(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    for key in WEIGHTS:
        if message.get(key, 1) not in (0, 1):
            raise DataError(f"a turn is trained on or it is not, so its {key} must be 0 or 1, not {message[key]!r}.")
    return all(message.get(key, 1) for key in WEIGHTS)


def rendered(
    template: ChatTemplate, chat: Sequence[Message], first: int = 0, images: bool = False, **more: Any
) -> RenderedChat:
    """The assistant's turns from message `first` on are trained. `more` holds the tools and the documents."""
    turns = turns_of(template)
    trained = [i >= first and is_trained(message) for i, message in enumerate(chat)]
    shown = [
        without_thought(message) | {"content": ""}
        if own and "tool_calls" in message and split_thought(message)[1].strip() and turns.misplaces_text
        else message
        for message, own in zip(chat, trained, strict=True)
    ]
    whole, places = _located(lambda messages: template.render(messages, images=images, **more), shown)
    if not turns.shows_replies:
        raise DataError("the chat template shows no reply in a chat of one question, so its turns cannot be found.")
    text, done, spans, reach = "", 0, [], []
    for assistants, group in itertools.groupby(range(len(chat)), lambda i: chat[i]["role"] == "assistant"):
        run = list(group)
        if not (assistants and any(trained[i] for i in run)):
            continue
        before = max((i for i in places if i < run[0]), default=None)
        low = places[before][1] if before is not None else 0
        high = min((begin for i, (begin, _) in places.items() if i != before and begin >= low), default=len(whole))
        stretch, led, start, used = _turn(turns, chat, run, trained, before, whole[low:high], more.get("tools"))
        text += whole[done:low]
        own = (
            _in_a_row(turns, stretch, start, {i: chat[i] for i in run}, trained) if run[1:] else [(start, len(stretch))]
        )
        spans += [(len(text) + a, len(text) + b) for a, b in own]
        led = led if trained[run[0]] else own[0][0]
        reach.append((len(text) + led, len(text) + len(stretch) + _closing_length(template, whole[low + used : high])))
        text, done = text + stretch, low + used
    text += whole[done:]
    every_turn = sum(trained) == sum(message["role"] == "assistant" for message in chat[first:])
    return RenderedChat(text, spans, reach, text == whole and every_turn)


def _turn(
    turns: Turns,
    chat: Sequence[Message],
    run: list[int],
    trained: list[bool],
    before: int | None,
    text: str,
    tools: Any,
) -> tuple[str, int, int, int]:
    """`text` lies between two messages that are not the assistant's.

    Returns what replaces its beginning, up to the turn's end; where in that the `lead` ends, and where the model
    begins to write; and the length of what is replaced.
    """
    role, blank = ("user", "") if before is None else (chat[before]["role"], _edges(chat[before]["content"])[2])
    opening, lead = turns.opening(role, blank), turns.lead(role, blank)

    def start_in(text: str) -> int:
        if before is None or opening is None:
            return max(0, text.rfind(next(filter(None, split_thought(chat[run[0]])), "").strip()))
        start = len(opening) if text.startswith(opening) else common_length(text, lead)
        return start + len(turns.header) * (role == "tool" and text.startswith(turns.header, start))

    start, following = start_in(text), [message["role"] for message in chat[run[-1] + 1 : run[-1] + 2]]
    length, omitted = turns.end_of(text[start:], chat[run[-1]], *following)
    stretch = text[: start + length] + omitted
    if len(run) == 1 and before is not None and turns.lost(stretch[len(lead) :], chat[run[0]]):
        stretch = lead + turns.written(chat[run[0]], tools)
    if turns.false_end and stretch.endswith(turns.false_end):
        stretch = stretch.removesuffix(turns.false_end) + turns.reply_end.token
    for i in run:
        if part := trained[i] and turns.lost(stretch[common_length(stretch, lead) :], chat[i]):
            raise DataError(f"the chat template leaves out the {part} of message {i + 1}, which would not be learned.")
    begin = start_in(stretch)
    return stretch, len(lead) if begin == len(opening or "") else begin, begin, start + length


def _closing_length(template: ChatTemplate, after: str) -> int:
    """Of the white space after a turn, or of all if only the end of the text follows."""
    return len(after) if after.strip() == template.tokenizer.eos_token else len(_edges(after)[0])


def _in_a_row(turns: Turns, text: str, start: int, run: dict[int, Message], trained: list[bool]) -> list[Span]:
    """Turns that follow each other. The opening of the next is not the model's, and some templates write none."""
    ends = "|".join(map(re.escape, turns.closers))
    joints = re.compile(rf"(?:{ends})(\s*{re.escape(turns.header)})" if ends and turns.header else "$^")
    edges = [start, *(edge for joint in joints.finditer(text, start) for edge in joint.span(1)), len(text)]
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    if len(spans) == len(run):
        return [span for span, i in zip(spans, run, strict=True) if trained[i]]
    for i in itertools.takewhile(lambda i: not trained[i], run):
        said = split_thought(run[i])[1].strip()
        start = max(start, text.find(said, start)) + len(said)
    if not all(itertools.dropwhile(operator.not_, (trained[i] for i in run))):
        raise DataError(f"the chat template joins the turns from message {min(run) + 1} on, whose weights differ.")
    return [(max(a, start), b) for a, b in spans if b > start]


def _located(render: Callable[[Sequence[Message]], str], chat: Sequence[Message]) -> tuple[str, dict[int, Span]]:
    """The chat's text, and where in it the text of each message lies that is not the assistant's."""
    whole = render(chat)
    wanted = [
        i for i, m in enumerate(chat) if m["role"] != "assistant" and (m["role"] != "system" or m["content"].strip())
    ]
    marked = render([_marked(message, i) if i in wanted else message for i, message in enumerate(chat)])
    if _MARK.sub("", marked) == whole:
        found, shift = {}, 0
        for mark in _MARK.finditer(marked):
            found[mark[1], int(mark[2])] = mark.start() - shift
            shift += len(mark[0])
        if all((side, i) in found for i in wanted for side in ("Begin", "End")):
            return whole, {i: (found["Begin", i], found["End", i]) for i in wanted}
    # The template reads a text, and so treats it differently with marks. What lies on one side of it stays the same.
    places = {}
    for i in wanted:
        before, *rest = _MARK.split(render([*chat[:i], _marked(chat[i], i), *chat[i + 1 :]]))[::3]
        if len(rest) < 2:
            raise DataError(f"the chat template leaves out message {i + 1}, whose role is {chat[i]['role']}.")
        begin = common_length(before, whole)
        end = len(whole) - common_length(rest[-1][::-1], whole[::-1])
        begin = begin if whole.startswith(before) else max(begin, end - len(rest[-2]))
        places[i] = begin, max(begin, end) if whole.endswith(rest[-1]) else begin + len(rest[-2])
    return whole, places


def _marked(message: Message, number: int) -> Message:
    before, text, after = _edges(message["content"])
    return message | {"content": f"{before}Zq9Begin{number}Z{text}Zq9End{number}Z{after}"}


def _edges(text: str) -> tuple[str, str, str]:
    """The white space before a text, which a template may trim, the text, and that after it."""
    return text.partition(text.strip()) if text.strip() else (text, "", "")
