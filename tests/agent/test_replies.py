"""Replies as models really write them, and not only as their templates would."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrl.agent import ToolCall, parse_reply, register_tool_format
from hybridrl.agent.replies.formats import TOOL_FORMATS
from hybridrl.agent.replies.reader import ReplyReader, ReplyStream
from hybridrl.config import ConfigError
from hybridrl.data.chat.template import chat_template
from tests.agent.templates import call, needs_trl, schema, tokenizer_for
from tests.agent.test_real_templates import TOOLS, USER, encode, render, written
from tests.tiny import CHATML, tiny_tokenizer

FAMILIES = [
    *("qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4_v5", "deepseekv3_v5_training", "deepseekv3_training"),
    *("deepseekv4_1_flash", "mistral_large_4", "llama3_1", "lfm2_2_5_v4", "olmo3_instruct", "muse_spark", "inkling"),
]
TRICKS = [
    "</tool_call>",
    "<tool_call>",
    "<think>",
    "{",
    "}",
    '"',
    "'",
    "\\",
    ", limit=1",
    ")",
    "]",
    "\n ",
    "null",
    "12",
]
WORDS = st.lists(st.sampled_from(TRICKS) | st.text("ab é😀", max_size=3), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b-c"]), inner, max_size=2),
    max_leaves=4,
)
FIND = ToolCall("look-up", {"query": "q"})


def read(name, text, prompt=None, tools=TOOLS):
    return parse_reply(tokenizer_for(name), encode(name, text), tools, None if prompt is None else encode(name, prompt))


def call_text(name, **arguments):
    return written(name, {"role": "assistant", "content": "", "tool_calls": [call("look-up", **arguments)]})


@needs_trl
@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(query=WORDS, nested=VALUES, size=st.integers(1, 9))
def test_any_arguments_come_back_and_a_stream_shows_only_what_the_whole_reply_has(name, query, nested, size):
    arguments, prompt = {"query": query, "filter": {"a": nested}}, render(name, [USER], prompt=True)
    reply = read(name, text := call_text(name, **arguments), prompt)
    assert (reply.text, reply.tool_calls) == ("", [ToolCall("look-up", arguments)])

    turn = {"role": "assistant", "content": "Héllo 😀 to=you <b>", "reasoning_content": "Hm, é < 3"}
    reader = ReplyReader(chat_template(tokenizer_for(name)))
    for ids in (encode(name, text), encode(name, written(name, turn))):
        whole = reader.read(ids, TOOLS, encode(name, prompt))
        stream = ReplyStream(reader, reader.begin(TOOLS, encode(name, prompt), partial=True))
        for start in range(0, len(ids), size):
            stream.add(ids[start : start + size])
            assert whole.text.startswith(stream.reading.text) and whole.reasoning.startswith(stream.reading.reasoning)
        assert (stream.reading.text, stream.reading.reasoning) == (whole.text, whole.reasoning)
    assert whole.text == turn["content"]


@needs_trl
@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_a_garbled_reply_never_raises(name, data):
    text = call_text(name, query="q", limit=1)
    pieces = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(lambda ends: text[ends[0] : ends[1]])
    garbled = "".join(data.draw(st.lists(pieces | st.sampled_from([*TRICKS, "[" * 2000]), max_size=4)))
    assert all(bool(found.error) != bool(found.name) for found in read(name, garbled).tool_calls)


@needs_trl
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "lfm2_2_5_v4"])
def test_a_call_drafted_in_a_thought_is_not_run_and_a_mention_of_the_tag_loses_none(name):
    real, draft = (call_text(name, query=query).rpartition("</think>")[2].strip() for query in ("q", "draft"))
    draft = draft.rpartition("<|")[0]
    for prompt, opening in (("Hi", "<think>"), ("Hi <think>\n", ""), (None, "<think>"), (None, "")):
        reply = read(name, f"{opening}Perhaps {draft}</think>\n\nI write <tool_call> and then:\n{real}", prompt)
        assert (reply.reasoning, reply.text) == (f"Perhaps {draft}", "I write <tool_call> and then:")
        assert reply.tool_calls == [FIND]
    assert read(name, f"Perhaps {draft} but no", "Hi <think>").tool_calls == []
    assert read(name, f"I must look. {real}", "Hi <think>").tool_calls == [FIND]  # It forgot to close its thought.


@needs_trl
@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("gptoss", '<|channel|>commentary to=functions.look-up <|constrain|>json<|message|>{"query":"q"}<|call|>', ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.look-up<|message|>{"query":"q"}<|call|>',
            "Wait.",
        ),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "look-up", "parameters": {"query": "q"}}', ""),
        ("qwen3_coder", "So:\n<function=look-up>\n<parameter=query>q</parameter>\n</function>", "So:"),
        ("qwen2_5", '<tool_call>{"name": "look-up", "arguments": "{\\"query\\": \\"q\\"}"}</tool_call> Done', " Done"),
        ("mistral_large_4", '[TOOL_CALLS] [{"name": "look-up", "arguments": {"query": "q"}, "id": "a"}]', ""),
    ],
)
def test_other_spellings_that_the_models_use(name, text, said):
    reply = read(name, text)
    assert (reply.text, reply.tool_calls) == (said, [FIND])


@needs_trl
def test_a_malformed_call_gets_a_message_stays_in_the_text_and_spoils_no_other():
    broken = '<tool_call>{"name": "look-up", "arguments": {query: 1}}</tool_call>'
    reply = read("qwen2_5", broken + call_text("qwen2_5", query="q"))
    assert reply.text == broken and "cannot be read" in reply.tool_calls[0].error and reply.tool_calls[1] == FIND
    assert read("qwen2_5", "<tool_call>look-up(1)</tool_call>").tool_calls[0].error
    assert read("llama3_1", '{"name": "Ada", "age": 36}').tool_calls == []
    unclosed = call_text("qwen3_coder", query="q", limit=3).replace("</parameter>", "", 1)
    assert "query is not closed" in read("qwen3_coder", unclosed).tool_calls[0].error
    assert read("qwen3_coder", "Use <function=look-up> so:" + call_text("qwen3_coder", query="q")).tool_calls == [FIND]
    assert read("qwen2_5", f"Sure. <think>{call_text('qwen2_5', query='q')}</think>No").tool_calls == []
    cut = encode("glm4_7", "<tool_call>look-up<arg_key>query</arg_key><arg_value>q</arg_value>")
    assert (
        "cut off" in ReplyReader(chat_template(tokenizer_for("glm4_7"))).read(cut, TOOLS, [], True).tool_calls[0].error
    )


@needs_trl
def test_arguments_get_the_types_of_their_schema():
    tool = schema("look-up", n="integer", x="number", code="string", on="boolean", items="array", wrong="integer")
    tool["function"]["parameters"]["$defs"] = {"Point": {"type": "object"}}
    tool["function"]["parameters"]["properties"] |= {
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "point": {"$ref": "#/$defs/Point"},
    }
    given = {"n": "3", "x": "2.5", "code": 7, "on": "true", "items": "[1]", "wrong": "many", "point": '{"a": 1}'}
    expected = {"n": 3, "x": 2.5, "code": "7", "on": True, "items": [1], "wrong": "many", "point": {"a": 1}}
    for name in ("qwen2_5", "qwen3_5_nothink"):
        [found] = read(name, call_text(name, **given, maybe=None), tools=[tool]).tool_calls
        assert json.dumps(found.arguments) == json.dumps(expected | {"maybe": None})


def with_calls(spelling):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + spelling + "{% endfor %}"
    return tiny_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))


def each(pattern):
    return (
        "{% for k, v in f.arguments.items() %}"
        + pattern.replace("VALUE", "{{ v if v is string else v | tojson }}")
        + "{% endfor %}"
    )


SPELLINGS = {  # As the models' cards show them.
    "seed": "<seed:tool_call>\n<function={{ f.name }}>\n"
    + each("<parameter={{ k }}>VALUE</parameter>\n")
    + "</function>\n</seed:tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="{{ f.name }}">\n'
    + each('<parameter name="{{ k }}">VALUE</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>",  # noqa: E501
    "pythonic": "[{{ f.name }}(" + each("{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}") + ")]",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_format_that_is_named_must_be_the_templates(name):
    template = chat_template(with_calls(SPELLINGS[name]))
    ReplyReader(template, name).require_calls()
    with pytest.raises(ConfigError, match=f"format=hermes does not read. Unset it, and the format is {name}"):
        ReplyReader(template, "hermes").require_calls()
    with pytest.raises(ConfigError, match=r"no format is named hermis\. Did you mean hermes"):
        ReplyReader(template, "hermis")


OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\S+) ",
            "close": " END",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}


@pytest.mark.parametrize("shipped", [False, True])
def test_an_unknown_format_is_refused_until_a_response_template_reads_it(shipped):
    def parse(text):
        tokenizer = with_calls("CALL {{ f.name }} {{ f.arguments | tojson }} END")
        tokenizer.response_template = OWN if shipped and known else None
        return parse_reply(tokenizer, tokenizer.encode(text), TOOLS, tokenizer.encode("<|im_start|>assistant\n"))

    known = False
    with pytest.raises(ConfigError, match=r"writes a call as 'CALL .* which no known format reads"):
        parse("")
    known = True
    if not shipped:
        register_tool_format("own", OWN)
    try:
        reply = parse('Well. CALL look-up {"limit": "2"} END<|im_end|>')
        assert (reply.text, reply.tool_calls) == ("Well.", [ToolCall("look-up", {"limit": 2})])
        assert "cannot be read" in parse("CALL look-up {oops} END").tool_calls[0].error
    finally:
        if not shipped:
            TOOL_FORMATS.unregister("own")
