import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrl.reward import RewardError, Score, default_compute_score, register_reward_function
from hybridrl.reward.scores import to_score


def gsm8k(response, truth):
    return default_compute_score("openai/gsm8k", response, truth)


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("#### 1,200", "1200"),
        ("#### 1200", "1,200"),
        ("#### $18", 18),
        ("####18.00 dollars", "18"),
        ("#### 18.", 18.0),
        ("#### 18, I think", "18"),
        ("#### **\\$18**", "18"),
        ("#### $\\boxed{18}$", "18"),
        ("####\n-$5", "-5"),
        ("#### \N{MINUS SIGN}5", -5),
        ("#### .5", "1/2"),
        ("#### 0.00001", 1e-5),
        ("#### 3\nNo, wait.\n#### 4\n#### Done", "4"),
        ("#### 4" + " and so on" * 100, "4"),
        ("#### 4", ["3", "4"]),
        ("#### 4", "2 + 2 = 4\n#### 4"),
    ],
)
def test_right_answers(response, truth):
    assert gsm8k(response, truth) == 1


@pytest.mark.parametrize(
    "answer",
    ["", "one", "-1", "10", "1.5", "1,5", "1/2", "1/0", "1e3", "1.0.0", "1e999999999", "1\n#### 2", "1" * 9999],
)
def test_wrong_answers(answer):
    assert gsm8k(f"It is 1.\n#### {answer}", "1") == 0


@given(st.integers(-(10**20), 10**20), st.sampled_from(["{}", "{:,}", "${:,}", "{}.0", "{:+}"]), st.integers(-1, 1))
def test_numbers_are_compared_as_numbers(number, style, offset):
    assert gsm8k("#### " + style.format(number), str(number + offset)) == (offset == 0)


def test_only_the_response_is_read():
    assert default_compute_score("gsm8k", "I asked the tool.", "18", {"tool_output": "#### 18"}) == 0


@pytest.mark.parametrize("truth", [None, "", "eighteen", []])
def test_a_bad_ground_truth_is_not_a_score_of_zero(truth):
    with pytest.raises(ValueError, match="ground_truth"):
        gsm8k("no answer", truth)


def test_an_unknown_source_says_what_to_set():
    with pytest.raises(RewardError, match=r"'gsm8'.*Did you mean gsm8k.*custom_reward_function\.path"):
        default_compute_score("gsm8", "", "")


def test_a_registered_function_gets_the_keywords_that_it_accepts():
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self, solution_str, *, bonus):
            return len(solution_str) + bonus

    register_reward_function("some")(Unhashable())
    register_reward_function("all")(lambda **kwargs: kwargs)
    assert default_compute_score("Some", "abc", None, bonus=2, other=1) == 5
    everything = dict(data_source="all", solution_str="a", ground_truth=1, extra_info={}, bonus=2)
    assert default_compute_score("all", "a", 1, bonus=2) == everything


@pytest.mark.parametrize("one", [1, 1.0, True, np.float32(1), np.int64(1), np.True_, np.array(1.0)])
def test_kinds_of_number(one):
    assert to_score(one) == Score(1.0)
    mixed = {"score": one, "acc": one, "pred": "18", "steps": [1], "rows": np.ones(2), "none": None, "nan": np.nan}
    assert to_score(mixed) == Score(1.0, {"acc": 1.0, "pred": "18"})


@pytest.mark.parametrize("result", [None, np.nan, -np.inf, "1", [1.0], {"reward": 1}, {"score": None}])
def test_what_is_not_a_score(result):
    score = to_score(result)
    assert score.value is None and repr(result) in score.error
