"""Rows that do not have verl's layout, and the settings that shape a prompt."""

import numpy as np
import pytest

from hybridrl.data import DataError

CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Add\n\n1 2"},
]
SYSTEM = {"System Prompt": "Be brief"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": CHAT, "groundTruth": "3", "solution": "long"},
        {"messages": [*CHAT, {"role": "assistant", "content": "3"}]},
        {"problem": [["Hi", "Hello"], ["Add\n\n1 2", None]], "Final Answer": " 3 "} | SYSTEM,
        {"conversation": [{"human": "Hi", "gpt": "Hello"}, {"human": "Add\n\n1 2", "gpt": "3"}]} | SYSTEM,
        {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]], "system": "Be brief"},
        {"prompt": str(np.array(CHAT)), "answer": "3"},
        {"prompt": str(CHAT), "Reward_Model": str({"ground_truth": "3"}), "answer": "not this"},
    ],
)
def test_obvious_columns_need_no_mapping(write, load, row, name):
    (task,) = load(write([row], name))
    assert (task.raw_prompt, task.ground_truth) == (CHAT, "3")


def test_a_flat_rows_other_columns_reach_the_reward(write, load):
    dataset = load(
        write([{"question": "a", "answer": 1, "level": 5, "Data Source": "s"}, {"question": "b"}]), default_source="d"
    )
    assert [(task.data_source, task.extra_info) for task in dataset] == [("s", {"answer": 1, "level": 5}), ("d", {})]
    assert dataset.inferred == {"prompts": {"question"}, "answers": {"answer"}}


def test_verls_layout_flattened_by_pandas(write, load):
    (task,) = load(write(b"prompt,reward_model.ground_truth,extra_info.index\nHi,7,0\n", "a.csv"))
    assert (task.ground_truth, task.extra_info) == ("7", {"index": "0"})


def test_key_mapping(write, load):
    file = write([{"task": {"text": "a", "gold": [1]}, "question": "not this", "answer": "nor this"}])
    (task,) = load(file, prompt_key="task.text", answer_key="task.gold")
    assert (task.raw_prompt[0]["content"], task.ground_truth) == ("a", [1])
    with pytest.raises(DataError, match=r"row 1, column 'answr': missing.*Did you mean answer\? data\.answer_key"):
        load(file, answer_key="answr")


def test_inference_can_be_turned_off(write, load):
    (task,) = load(write([{"prompt": "a", "answer": 1, "system": "s"}]), infer_columns=False)
    assert (len(task.raw_prompt), task.ground_truth, task.extra_info) == (1, None, {})


def test_system_prompt_and_reply_prefix_count_as_the_prompts_tokens(write, load, tokenizer):
    file, settings = write([{"prompt": "a"}, {"prompt": CHAT}]), {"system_prompt": "Think", "reply_prefix": "<think>"}
    first, second = load(file, **settings)
    assert tokenizer.decode(first.prompt_ids) == (
        "<|im_start|>system\nThink<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>"
    )
    assert second.raw_prompt == CHAT
    limits = (len(second.prompt_ids), len(second.prompt_ids) - 1)
    assert [len(load(file, max_prompt_length=n, filter_overlong_prompts=True, **settings)) for n in limits] == [2, 1]


def test_plain_text(write, load, tokenizer):
    (task,) = load(write([{"text": "Once upon"}]), use_chat_template=False, reply_prefix=" a")
    assert tokenizer.decode(task.prompt_ids) == "Once upon a"
