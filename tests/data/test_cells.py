"""verl's layout after pandas has flattened it."""

import pytest

from hybridrl.data import DataError

ROW = {"prompt": "Hi", "reward_model.ground_truth": "7", "extra_info.tools.calculator": "on", "extra_info.level": None}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.csv"])
def test_every_format_is_nested_again(write, load, name):
    rows = f"{','.join(ROW)}\nHi,7,on,\n".encode() if name == "a.csv" else [ROW]
    (task,) = load(write(rows, name))
    assert (task.ground_truth, task.extra_info) == ("7", {"tools": {"calculator": "on"}})


@pytest.mark.parametrize(
    ("columns", "truth"),
    [
        ({"reward_model.ground_truth": 0}, 0),
        ({"Reward Model.Ground Truth": "7"}, "7"),
        ({"reward_model.ground_truth.target": ["a"]}, {"target": ["a"]}),
        ({"reward_model": '{"style": "rule"}', "reward_model.ground_truth": "7"}, "7"),
        ({"reward_model": {"ground_truth": "7"}, "reward_model.ground_truth": "8"}, "7"),
    ],
)
def test_the_ground_truth(write, load, columns, truth):
    assert load(write([{"prompt": "Hi"} | columns]))[0].ground_truth == truth


def test_settings_may_name_flattened_columns(write, load):
    file = write([{"extra_info.q": "Hi", "extra_info.a": "7", "extra_info.set": "s"}])
    (task,) = load(file, prompt_key="extra_info.q", answer_key="extra_info.a", reward_fn_key="extra_info.set")
    assert (task.raw_prompt[0]["content"], task.ground_truth, task.data_source) == ("Hi", "7", "s")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"extra_info.a": 1, "extra_info.a.b": 2}, r"column 'extra_info\.a\.b': another column gives 'a' the value 1"),
        ({"extra_info" + ".a" * 2000: 1}, "nested 64 levels deep"),
    ],
)
def test_what_cannot_be_nested_is_refused(write, load, columns, message):
    with pytest.raises(DataError, match=message):
        load(write([{"prompt": "Hi"} | columns]))
