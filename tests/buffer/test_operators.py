import statistics

import numpy as np
import pytest
import torch

from hybridrl.buffer import OPERATORS, Pipeline, register_operator
from hybridrl.config import ConfigError, load_config
from hybridrl.config.buffer import BufferConfig
from hybridrl.errors import HybridRLError
from tests.buffer.samples import bare, exact, scored


def pipeline(**operators):
    return Pipeline(BufferConfig(operators=list(operators), operators_args=operators))


def test_operators_run_in_order_from_the_command_line():
    words = "buffer.operators=[clip_reward,filter_no_spread] +buffer.operators_args.clip_reward.high=0.1"
    kept, metrics = Pipeline(load_config(words.split()).buffer)([scored("a", [5.3, 7.1]), scored("b", [-2, 9])])
    assert [(e.key, e.rewards.tolist()) for e in kept] == [("b", [-2, np.float32(0.1)])]
    assert metrics == {"buffer/clip_reward/dropped": 0, "buffer/filter_no_spread/dropped": 1}


def test_the_reward_range_includes_its_ends():
    groups = [scored("low", [0, 0.1]), scored("edge", [0.1] * 6), scored("in", [0, 1]), scored("high", [1, 1])]
    assert [e.key for e in pipeline(filter_reward_range={"low": 0.1, "high": 0.5})(groups)[0]] == ["edge", "in"]
    assert [e.key for e in pipeline(filter_reward_range={"high": 0.1})(groups)[0]] == ["low", "edge"]


def test_a_new_reward_lands_on_the_last_token_and_leaves_the_input_alone():
    given = scored("a", [1, 0, 0], [3, 8, 0])
    given.rows["reward_baselines"] = torch.full((3,), 0.25)
    before = exact(given.rows)
    (scaled,), _ = pipeline(scale_reward={"scale": 2, "shift": -1})([given])
    expected = torch.zeros(3, 8)
    expected[0, 2], expected[1, 7] = 1, -1
    assert torch.equal(scaled.rows["token_level_scores"], expected) and exact(given.rows) == before
    assert scaled.rows["reward_baselines"].tolist() == [-0.5] * 3


def test_an_episode_of_several_rows_counts_once():
    given = scored("a", [1, 2, 3])
    given.rows["uid"], given.rows["sample"], given.rows["part"] = ["a"] * 3, np.array([0, 0, 1]), np.array([0, 1, 0])
    assert pipeline(filter_no_spread={})([given])[0] == []
    (scaled,), _ = pipeline(scale_reward={"scale": 2, "shift": 1})([given])
    assert scaled.rows["token_level_scores"].sum(-1).tolist() == [2, 5, 7]


def test_priorities_add_up():
    rewards = [0, 0.5, 2]
    operators = pipeline(prioritize_reward={"weight": -1}, prioritize_spread={}, prioritize_recency={"weight": 0.1})
    (ranked,), _ = operators([scored("a", rewards, version=30, priority=100)])
    assert ranked.priority == pytest.approx(100 - statistics.mean(rewards) + statistics.pstdev(rewards) + 3)


def test_a_users_operator(request):
    register_operator("Mine")(lambda experiences, result: result)
    request.addfinalizer(lambda: OPERATORS.unregister("mine"))
    assert pipeline(mine={"result": ([], {"seen": 4})})([bare("a")])[1] == {
        "buffer/mine/dropped": 1,
        "buffer/mine/seen": 4,
    }
    for result, message in ((None, "must return a list"), ([bare("a"), bare("a")], "a key twice")):
        with pytest.raises(HybridRLError, match=f"'mine'.*{message}"):
            pipeline(mine={"result": result})([])


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ({"clip_rewards": {}}, "Did you mean clip_reward"),
        ({"clip_reward": {"hi": 1}}, "clip_reward.*'hi'.*takes low, high"),
        ({"clip_reward": {"high": "one"}}, "clip_reward.high takes a number"),
        ({"clip_reward": {"low": 1, "high": 0}}, "above"),
    ],
)
def test_bad_operators_are_refused(operators, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(**operators)([])
