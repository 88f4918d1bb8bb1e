"""One reply, read as its text arrives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridrl.agent.replies.arguments import typed
from hybridrl.agent.replies.formats import Syntax, ToolFormat
from hybridrl.data.messages import REASONING_KEYS

Tools = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # What to tell the model, if the call cannot be read.


@dataclass(frozen=True)
class ParsedReply:
    """A reply in its parts. A call that cannot be read has an `error`, and stays in the text."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]


class Reading:
    """`text` and `reasoning` only grow: what may yet turn out to be a tag is held back."""

    def __init__(
        self,
        form: ToolFormat,
        tools: Tools,
        prefix: str = "",
        calls: bool = True,
        thoughts_apart: bool = True,
        partial: bool = False,
    ) -> None:
        """`prefix` is what the prompt has written of the reply; for a template that is not built in, all the prompt."""
        from transformers.utils.chat_parsing import ResponseParser

        self._syntax = form if isinstance(form, Syntax) else None
        functions = (tool.get("function", tool) for tool in tools or ())
        self._schemas = {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, Mapping)}
        if isinstance(form, Syntax):
            self._parser = ResponseParser(form.template(calls, thoughts_apart, partial), prefix=prefix)
        else:
            fields = {name: spec for name, spec in form["fields"].items() if calls or name != "tool_calls"}
            self._parser = ResponseParser(form | {"fields": fields}, prefix=prefix, tools=tools)
        self._looks_for_calls = calls
        self._whole = self._text = self._thought = ""
        self._apart = self._failed = False
        self.tool_calls: list[ToolCall] = []

    @property
    def text(self) -> str:
        return self._text.lstrip("\n").rstrip()  # Indentation is part of it.

    @property
    def reasoning(self) -> str:
        return self._thought.strip()

    def feed(self, text: str) -> None:
        self._whole += text
        self._take(self._parser.feed, text)

    def finish(self, cut: bool = False) -> ParsedReply:
        """A reply that was `cut` may end in a call that only seems whole."""
        self._take(lambda _: self._parser.finalize()[1], "")
        end = self._syntax.end if self._syntax and self._looks_for_calls else ""
        closed = bool(end) and self._whole.rstrip().endswith(end)
        if closed and not self.tool_calls and self.text.endswith(end):
            self._refuse("it is not in the form that the instructions show")
        if cut and end and self.tool_calls and not closed and not self._whole.rstrip().endswith(self.text or "\0"):
            self.tool_calls.pop()
            self._refuse("it was cut off")
        return ParsedReply(self.text, self.reasoning, self.tool_calls)

    def _take(self, parse: Any, text: str) -> None:
        try:
            events = [] if self._failed else parse(text)
        except (ValueError, LookupError, RecursionError) as error:  # Only a template that reads the calls itself.
            self._failed, self._text = True, self._whole
            return self._refuse(str(error).partition("\n")[0])
        for event in events:
            name, chunk = event["field"], event.get("text", "")
            if event["type"] == "region_close" and name == "tool_calls":
                self._read(event["value"])
            if name in REASONING_KEYS:
                self._thought += "\n" if event["type"] == "region_open" else chunk
            if name not in ("content", "aside"):
                self._apart = True
            elif chunk:
                joined = self._apart and self._text[-1:].strip() and chunk[0].strip()
                self._text, self._apart = self._text + ("\n" if joined else "") + chunk, False
            elif event["type"] == "region_close" and self._syntax and self._syntax.markup:
                self._apart = True

    def _read(self, value: Any) -> None:
        try:
            if self._syntax:
                found = list(self._syntax.read(value[1]))
            else:
                functions = [call.get("function", call) for call in (value if isinstance(value, list) else [value])]
                found = [(function["name"], function.get("arguments")) for function in functions]
            if not found:
                raise ValueError("it is empty")
            self.tool_calls += [ToolCall(name, typed(given, self._schemas.get(name))) for name, given in found]
        except (ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
            self._refuse(str(error))
            if self._syntax:
                written = "".join(value)
                self._text += written + (self._syntax.end if written + self._syntax.end in self._whole else "")

    def _refuse(self, reason: str) -> None:
        self.tool_calls.append(ToolCall(error=f"The tool call cannot be read ({reason})."))
