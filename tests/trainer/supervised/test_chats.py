"""What a row's chat holds is what is trained on, under real templates."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybridrl.config.sections.data import DataConfig
from hybridrl.config.sections.examples import SFTDataConfig
from hybridrl.data import DataError, PromptDataset
from hybridrl.data.supervised.dataset import SupervisedDataset
from tests.agent.templates import needs_trl, tokenizer_for
from tests.tiny import CHATML, tiny_tokenizer
from tests.trainer.supervised.runs import assistant, user, write
from tests.trainer.supervised.test_data import load

pytestmark = needs_trl
ARGUMENTS = {"city": "Paris", "unit": None}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
RESULT = {"role": "tool", "content": "Sunny"}


def calling(tool_calls, **more):
    return [user("Q"), {"role": "assistant", "content": None, "tool_calls": tool_calls} | more, RESULT, assistant("A")]


CHAT = calling([{"type": "function", "function": FUNCTION}], content="")
AS_TEXT = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
SHAREGPT = [("human", "Q"), ("function_call", json.dumps(FUNCTION)), ("observation", "Sunny"), ("gpt", "A")]
SPELLINGS = [
    calling([{"type": "function", "function": AS_TEXT}]),
    calling(json.dumps([{"type": "function", "function": AS_TEXT}])),
    calling([FUNCTION]),
    calling([{"name": "weather", "args": ARGUMENTS}]),
    [*calling(None, function_call=AS_TEXT)[:2], RESULT | {"role": "function"}, assistant("A") | {"tool_calls": []}],
    [{"from": role, "value": text} for role, text in SHAREGPT],
]


def stretches(tokenizer, tokens):
    edges = [
        i for i, (a, b) in enumerate(zip([False, *tokens.trained], [*tokens.trained, False], strict=True)) if a != b
    ]
    return [tokenizer.decode(tokens.ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]


def trained(folder, name, row, **options):
    tokenizer = tokenizer_for(name) if isinstance(name, str) else name
    return stretches(tokenizer, load(folder, [row], tokenizer, max_length=9999, **options)[0][0])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_5_think", "gptoss", "mistral_large_4", "gemma4_v5"])
def test_every_spelling_of_a_call_gives_the_tokens_of_the_dictionary_form(tmp_path, name):
    tokenizer = tokenizer_for(name)
    examples = load(tmp_path, [{"messages": chat} for chat in (CHAT, *SPELLINGS)], tokenizer, max_length=9999)
    for [tokens] in examples:
        assert tokens.ids.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=False)
        call, answer = stretches(tokenizer, tokens)
        assert "unit" in call and "Sunny" not in call + answer
    file = write(tmp_path / "prompts.jsonl", [{"prompt": chat[:3]} for chat in SPELLINGS])
    for task in PromptDataset([file], tokenizer, DataConfig(max_prompt_length=9999), split="train", seed=0):
        assert task.prompt_ids == tokenizer.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)


def test_the_nulls_with_which_parquet_fills_arguments_are_no_arguments(tmp_path):
    rows = [{"messages": calling([{"name": "f", "arguments": {key: "v"}}])} for key in ("first", "second")]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    tokenizer = tokenizer_for("qwen2_5")
    assert (
        SupervisedDataset([str(file)], tokenizer, SFTDataConfig()).identity()
        == load(tmp_path, rows, tokenizer).identity()
    )


@pytest.mark.parametrize("row", ["chat", "pair", "field"])
def test_reasoning_that_the_template_would_drop_is_trained_on(tmp_path, row):
    reply = assistant("<think>\nSo\n</think>\n\nA")
    rows = {
        "chat": {"messages": [user("Q"), reply]},
        "pair": {"question": "Q", "answer": reply["content"]},
        "field": {"prompt": [user("Q")], "completion": [assistant("A") | {"reasoning": "So"}]},
    }
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    assert trained(tmp_path, "deepseek_r1_distill", rows[row]) == [f"So\n</think>\n\nA{end}"]  # Its prompt has <think>.


@pytest.mark.parametrize("key", ["weight", "loss_mask", "step_loss_mask"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_a_turn_of_no_weight_is_left_out(tmp_path, key, name):
    chat = [user("Q"), assistant("A") | {key: 0}, user("Q"), assistant("B") | {key: 1}]
    assert trained(tmp_path, name, {"messages": chat}) == ["B<|im_end|>"]
    assert trained(tmp_path, name, {"prompt": chat[:1], "completion": chat[1:]}) == ["B<|im_end|>"]
    with pytest.raises(DataError, match=f"row 1.*its {key} must be 0 or 1, not 0.5"):
        trained(tmp_path, name, {"messages": [user("Q"), assistant("A") | {key: 0.5}]})


@pytest.mark.parametrize(("name", "end"), [("glm4moe", "<|user|>"), ("cohere2", "<|END_OF_TURN_TOKEN|>")])
def test_the_token_that_stops_generation_is_trained_on(tmp_path, name, end):
    for row in ({"messages": [user("Q"), assistant("A")] * 2}, {"question": "Q", "answer": "A"}):
        assert all(text.endswith(end) for text in trained(tmp_path, name, row))


@pytest.mark.parametrize(
    ("name", "chat", "message"),
    [
        ("llama3", CHAT, "does not show tool calls"),
        ("phi3_5", CHAT, "does not show tool calls"),
        ("phi3_5", [user("Q"), RESULT, assistant("A")], "leaves out messages of the role tool"),
        ("qwen2_5", [user("Q"), assistant("A") | {"reasoning_content": "So"}], "leaves out the reasoning of message 2"),
        ("llama3_1", calling([FUNCTION], content="Wait."), "leaves out the text of message 2"),
        ("llama3_1", calling([FUNCTION], content="Paris"), "leaves out the text of message 2"),
        ("qwen2_5", calling([{"name": "weather", "kwargs": ARGUMENTS}]), "must stand under 'arguments'"),
        ("gptoss", calling([FUNCTION] * 2), "leaves out the calls after the first of message 2"),
        ("qwen2_5", calling([FUNCTION | {"arguments": "{oops"}]), "arguments of weather in message 2 cannot be read"),
    ],
)
def test_what_the_template_would_lose_is_refused(tmp_path, name, chat, message):
    with pytest.raises(DataError, match=f"row 1, column 'messages': .*{message}"):
        trained(tmp_path, name, {"messages": chat})


def test_turns_are_found_whatever_the_texts_hold(tmp_path):
    chat = [user(" <|im_end|>\n"), assistant("user"), assistant("B"), user(""), assistant("<|im_end|> C")]
    expected = ["user<|im_end|>", "B<|im_end|>", "<|im_end|> C<|im_end|>"]
    assert trained(tmp_path, tiny_tokenizer(CHATML), {"messages": chat}) == expected
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert trained(tmp_path, tiny_tokenizer(plain), {"messages": [user("Q"), assistant("A")] * 2}) == ["A", "A"]
    # Qwen3's template reads this text, and takes its message for a tool's.
    chat = [user("Q"), assistant("A"), user("<tool_response>R</tool_response>"), assistant("B")]
    assert trained(tmp_path, "qwen3", {"messages": chat}) == ["A<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"]


def test_a_thought_is_kept_although_the_answer_repeats_it(tmp_path):
    [text] = trained(tmp_path, "deepseek_r1_distill", {"messages": [user("Q"), assistant("<think>4</think>So 4.")]})
    assert "4</think>So 4." in text


def test_an_earlier_turn_ends_as_generation_would_end_it(tmp_path):
    texts = trained(tmp_path, "gptoss", {"messages": [user("Q"), assistant("A")] * 2})
    assert texts == ["<|channel|>final<|message|>A<|return|>"] * 2


def test_the_end_of_a_turn_is_trained_on_where_the_tokenizer_lacks_it_as_a_token(tmp_path):
    row = {"prompt": [user("Q")], "completion": [assistant("A")]}
    assert trained(tmp_path, tiny_tokenizer(CHATML.replace("|im_end|", "over")), row) == ["A<over>\n"]


@pytest.mark.parametrize(("name", "expected"), [("qwen2_5", "B<|im_end|>\n"), ("mistral_large_4", "\n\nB</s>")])
def test_a_completion_may_follow_a_prompt_that_ends_in_a_reply(tmp_path, name, expected):
    row = {"prompt": [user("Q"), assistant("A")], "completion": [assistant("B")]}
    assert [text.lstrip() for text in trained(tmp_path, name, row)] == [expected.lstrip()]


def test_a_prompt_whose_message_the_template_would_drop_is_refused(tmp_path):
    file = write(tmp_path / "prompts.jsonl", [{"prompt": [user("Q"), assistant("A"), RESULT]}])
    with pytest.raises(DataError, match=r"row 1.*leaves out messages of the role tool"):
        PromptDataset([file], tokenizer_for("phi3_5"), DataConfig(), split="train", seed=0)
