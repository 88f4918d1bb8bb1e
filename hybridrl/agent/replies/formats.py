"""The formats in which models write reasoning and tool calls, as transformers' response templates."""

import re
from dataclasses import dataclass, replace
from typing import Any

from hybridrl.agent.replies.calls import NAME, CallReader, Calls, gemma, json_objects, named_json, pythonic, tagged
from hybridrl.runtime.registry import Registry

ResponseTemplate = dict[str, Any]
_VERBATIM = {"content": "text", "content_args": {"strip": False}, "repeats": True}
_JSON_STRING = r'(?<!\\)"(?:[^"\\]|\\.)*+"'


@dataclass(frozen=True)
class Syntax:
    """A built-in format. Its template only finds the calls, so that one that is malformed spoils no other.

    The patterns are those of the `regex` package. `open` looks ahead for a call, so that a mention of its tag is text.
    """

    open: str | None = None
    read: CallReader = json_objects
    end: str = ""  # The tag that closes the calls. Without one they reach to the reply's end.
    string: str | None = None  # A string among the arguments, in which that tag closes nothing.
    after: str = ""  # Or else, what the tag must follow.
    tokens: tuple[str, ...] = ()  # Those that only `read` knows, which a tokenizer may count as special.
    thought: tuple[str, str] = ("<think>", "</think>")
    header: str | None = None  # Where a reply is a series of messages: the opening of a thought.
    markup: str | None = None  # And what stands between them.

    def template(self, calls: bool, thoughts_apart: bool, partial: bool = False) -> ResponseTemplate:
        """Unless `thoughts_apart`, a thought is text, tags and all, in which no call counts.

        In a `partial` reply a call never ends, since a piece of it does not tell whether a string is open.
        """
        begin, end = map(re.escape, self.thought)
        # Later in a reply, only a whole thought is more than a mention.
        later = rf"(?={begin}.+?{end})"
        fields: dict[str, Any] = {"content": _VERBATIM | ({"close_pattern": self.markup} if self.markup else {})}
        if thoughts_apart or self.header:
            opening = self.header or rf"\A\s*(?:{begin}|(?={end}))|{later}{begin}"
            fields["reasoning_content"] = _VERBATIM | {"open_pattern": opening, "close_pattern": end}
        else:
            fields["aside"] = _VERBATIM | {"open_pattern": rf"\A\s*(?={begin})|{later}", "close_pattern": f"(?={end})"}
        if calls and self.open:
            skip = f"{self.string}(*SKIP)(*FAIL)|" if self.string else ""
            closing = (
                {"close_pattern": f"{skip}(?<={self.after}){re.escape(self.end)}"} if self.end and not partial else {}
            )
            found = {"open_pattern": f"(?P<opening>{self.open})", "transform": ["{opening}", "{content}"]}
            fields["tool_calls"] = _VERBATIM | found | closing
        return {"start_anchor_pattern": "(?!)", "fields": fields}


ToolFormat = Syntax | ResponseTemplate
TOOL_FORMATS: Registry[ToolFormat] = Registry("tool-call format")
NO_CALLS = Syntax()


def register_tool_format(name: str, response_template: ResponseTemplate) -> None:
    """Add a format, as a response template of transformers with the fields `content` and `tool_calls`.

    It is tried for every model, and `multi_turn.format` may name it.
    """
    from transformers.utils.chat_parsing import ResponseParser

    ResponseParser(response_template, prefix="")  # It raises if the template is malformed.
    if name in TOOL_FORMATS and not isinstance(TOOL_FORMATS.get(name), Syntax):  # Its file was edited and read again.
        TOOL_FORMATS.unregister(name)
    TOOL_FORMATS.register(name, response_template)


def _invocations(prefix: str, tail: str = "") -> CallReader:
    """`<invoke name=...>` and `<parameter name=...>`, under the prefix that a model gives its tags."""
    key = rf'<{prefix}parameter name="([^"]*)"(?: string="(?P<string>true|false)")?>'
    return tagged(rf'<{prefix}invoke name="([^"]*)">', key, f"</{prefix}parameter>", f"</{prefix}invoke>{tail}")


def _mistral(text: str) -> Calls:
    named = named_json(rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?:\[TOOL_CALLS\])?")
    return json_objects(text) if text.lstrip().startswith("[") else named(text)


_BAR, _JOIN = "\uff5c", "\u2581"  # DeepSeek's tags are spelled with these.


def _deepseek(name: str) -> str:
    return f"<{_BAR}tool{_JOIN}{name.replace(' ', _JOIN)}{_BAR}>"


_DSML = f"{_BAR}DSML{_BAR} ?"
_ASSISTANT = r"(?:<\|start\|>assistant)?"
_CHANNEL = r"<\|channel\|>\w+"
_CONTENT_TYPE = r"(?:\s*(?:<\|constrain\|>)?\w{1,16})?\s*<\|message\|>"
_FUNCTIONS = Syntax(
    rf"(?:<tool_call>\s*)?(?=<function={NAME}>\s*(?:<parameter=|</function>))",
    tagged(r"<function=([^>]*)>", r"<parameter=([^>]*)>\n?", r"\n?</parameter>", "</function>"),
    "</tool_call>",
    after=r"</function>\s*",
)
_DEEPSEEK = Syntax(
    rf"{_deepseek('calls begin')}(?=\s*{_deepseek('call begin')})",
    named_json(
        rf"{_deepseek('call begin')}function{_deepseek('sep')}({NAME})\s*```json", rf"```\s*{_deepseek('call end')}"
    ),
    _deepseek("calls end"),
    _JSON_STRING,
    tokens=(_deepseek("sep"), _deepseek("call end")),
)
_LFM = Syntax(r"<\|tool_call_start\|>(?=\s*\[)", pythonic(), "<|tool_call_end|>", after=r"\]\s*")

# verl's names, and for the rest vLLM's where it has one.
_BUILT_IN = {
    "hermes": Syntax(r"<tool_call>(?=\s*\{)", json_objects, "</tool_call>", _JSON_STRING),
    "qwen3_coder": _FUNCTIONS,
    "seed": replace(
        _FUNCTIONS,
        open=r"<seed:tool_call>(?=\s*<function=)",
        end="</seed:tool_call>",
        thought=("<seed:think>", "</seed:think>"),
    ),
    "glm": Syntax(
        rf"<tool_call>(?=\n?{NAME}\s*(?:<arg_key>|</tool_call>))",
        tagged(f"({NAME})", r"<arg_key>([^<]*)</arg_key>\s*<arg_value>", "</arg_value>", r"\Z"),
        "</tool_call>",
        after=rf"(?:</arg_value>|<tool_call>\n?{NAME})\s*",
    ),
    "minimax": Syntax(r"<minimax:tool_call>(?=\s*<invoke)", _invocations(""), "</minimax:tool_call>"),
    "kimi": Syntax(
        r"<\|tool_calls_section_begin\|>(?=\s*<\|tool_call_begin\|>)",
        named_json(
            rf"<\|tool_call_begin\|>\s*(?:functions\.)?({NAME}):\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
        ),
        "<|tool_calls_section_end|>",
        _JSON_STRING,
        tokens=("<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": replace(
        _DEEPSEEK, read=named_json(f"{_deepseek('call begin')}({NAME}){_deepseek('sep')}", _deepseek("call end"))
    ),
    "deepseek_v4": Syntax(
        rf"<{_DSML}\w*calls>(?=\s*<{_DSML}invoke)", _invocations(_DSML, rf"(?:\s*</{_DSML}\w*calls>)?")
    ),
    "gemma4": Syntax(
        r"<\|tool_call>(?=call:)",
        gemma,
        "<tool_call|>",
        r'<\|"\|>.*?<\|"\|>',
        thought=("<|channel>thought", "<channel|>"),
    ),
    "gpt-oss": Syntax(
        rf"{_ASSISTANT}(?:{_CHANNEL})? ?to=(?={NAME}\s*(?:{_CHANNEL})?{_CONTENT_TYPE})",
        named_json(rf"(?:functions\.)?({NAME})\s*(?:{_CHANNEL})?{_CONTENT_TYPE}", r"(?:<\|end\|>)?"),
        "<|call|>",
        _JSON_STRING,
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        header=rf"{_ASSISTANT}<\|channel\|>analysis<\|message\|>",
        markup=rf"{_ASSISTANT}<\|channel\|>(?:final|commentary){_CONTENT_TYPE}|<\|end\|>",
    ),
    "mistral": Syntax(
        rf"\[TOOL_CALLS\](?=\s*(?:\[\s*\{{|{NAME}\[(?:ARGS|CALL_ID)\]))",
        _mistral,
        thought=("[THINK]", "[/THINK]"),
        tokens=("[ARGS]", "[CALL_ID]"),
    ),
    "llama3_json": Syntax(
        r'(?:<\|python_tag\|>|(?<=\A\s*|\n))(?=\{\s*(?:"type":\s*"function",\s*)?'
        r'"name":\s*"[^"]*",\s*"(?:parameters|arguments)":)'
    ),
    "pythonic": Syntax(
        rf"(?:<\|python_start\|>|(?<=\A\s*|\n))(?=\[{NAME}\(\s*(?:\w+\s*=|\)))", pythonic(), "<|python_end|>"
    ),
    "lfm2": _LFM,
    "lfm2_unescaped": replace(_LFM, read=pythonic(escapes=False)),
    "olmo3": Syntax(rf"<function_calls>(?=\s*{NAME}\()", pythonic(), "</function_calls>", after=r"\)\s*"),
    "muse": Syntax(
        rf"{_ASSISTANT} ?to={NAME}<\|message\|>\s*<atem:function_calls>",
        _invocations("atem:"),
        "</atem:function_calls>",
        thought=("to=self<|message|>", "<|eom|>"),
        header=rf"{_ASSISTANT} ?to=self<\|message\|>",
        markup=rf"{_ASSISTANT}(?: ?to=(?:user|commentary))?<\|message\|>|<\|eom\|>",
    ),
    "inkling": Syntax(
        rf"(?:{NAME})?<\|content_invoke_tool_json\|>",
        json_objects,
        "<|end_message|>",
        _JSON_STRING,
        thought=("<|content_thinking|>", "<|end_message|>"),
        header=r"<\|content_thinking\|>",
        markup=r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    ),
}
for _name, _syntax in _BUILT_IN.items():
    TOOL_FORMATS.register(_name, _syntax)
