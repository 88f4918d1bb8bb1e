import json
import math

import pytest
import torch

from hybridrl.algorithms import ADV_ESTIMATORS, AdvantagePipeline, AlgoConfig
from hybridrl.algorithms.config import KLControlConfig, OverlongBufferConfig, RolloutCorrectionConfig
from hybridrl.algorithms.shaping import KLController
from tests.algorithms.batches import assert_close, poisoned, random_batch


def scored(scores, lengths=None):
    lengths = torch.tensor(lengths or [2] * len(scores))
    mask = (torch.arange(8) < lengths[:, None]).long()
    return {
        "uid": ["a"] * len(scores),
        "response_mask": mask,
        "response_length": lengths,
        "truncated": lengths == 8,
        "token_level_scores": torch.tensor(scores)[:, None] * (torch.arange(8) == lengths[:, None] - 1),
        "old_log_probs": torch.full(mask.shape, -1.0),
        "ref_log_prob": torch.full(mask.shape, -1.5),
        "rollout_log_probs": torch.full(mask.shape, -1.0),
    }


def pipeline(adv_estimator="rloo", **keys):
    return AdvantagePipeline(AlgoConfig(adv_estimator=adv_estimator, **keys), max_response_length=8)


def totals(result):
    return result[0]["token_level_rewards"].sum(-1)


def test_by_default_rewards_are_the_scores_and_no_model_pass_is_asked_for():
    batch, plain = scored([1.0, 0.0]), pipeline()
    columns, metrics = plain(batch)
    assert plain.inputs == {"token_level_scores", "response_mask", "uid"}
    assert set(columns) == {"token_level_rewards", "advantages", "returns"}
    assert torch.equal(columns["token_level_rewards"], batch["token_level_scores"])
    assert metrics == {}
    assert plain.resample(batch["token_level_scores"], torch.Generator()) is None


@pytest.mark.parametrize("name", sorted(set(ADV_ESTIMATORS.list_available()) - {"zero"}))
def test_every_stage_together_ignores_masked_junk_and_leaves_its_inputs_alone(name):
    def batch():
        made = random_batch(2)
        lengths = made["response_mask"].sum(-1)
        return made | {
            "token_level_scores": made["token_level_rewards"],
            "response_length": lengths,
            "truncated": lengths == 4,
        }

    keys = {
        "use_kl_in_reward": True,
        "use_score_scaling": True,
        "use_score_norm": True,
        "score_clip": 1.0,
        "mask_truncated": True,
        "overlong_buffer": OverlongBufferConfig(enable=True, len=6),
        "rollout_correction": RolloutCorrectionConfig("token", rollout_rs="token_k1", rollout_rs_threshold=1.5),
    }
    given = batch()
    columns, metrics = pipeline(name, **keys)(given)
    torch.testing.assert_close(pipeline(name, **keys)(poisoned(given, math.nan)), (columns, metrics))
    assert all((given[key] == value).all() for key, value in batch().items())
    assert columns["advantages"].any()
    assert not columns["token_level_rewards"][given["response_mask"] == 0].any()


def test_the_overlong_penalty_grows_over_the_buffer():
    shaped = pipeline(overlong_buffer=OverlongBufferConfig(enable=True, len=4, penalty_factor=2.0))
    assert_close(totals(shaped(scored([1.0] * 4, [3, 4, 5, 8]))), [1, 1, 0.5, -1])
    earlier = pipeline(overlong_buffer=OverlongBufferConfig(enable=True, len=2, max_resp_len=6))
    assert_close(totals(earlier(scored([1.0] * 4, [4, 5, 6, 8]))), [1, 0.5, 0, -1])


@pytest.mark.parametrize("centre", [False, True])
def test_scores_are_scaled_by_all_scores_so_far(centre):
    scaled = pipeline(use_score_scaling=True, use_score_norm=centre)
    scaled(scored([1.0, 5.0, 2.0]))
    everything = torch.tensor([1.0, 5.0, 2.0, -3.0, 4.0])
    expected = (everything[3:] - centre * everything.mean()) / everything.std()
    assert_close(totals(scaled(scored([-3.0, 4.0]))), expected)


def test_scaling_leaves_scores_alone_until_they_differ():
    assert_close(totals(pipeline(use_score_scaling=True)(scored([0.1] * 6))), [0.1] * 6)


def test_an_empty_response_gets_no_reward_and_shifts_no_other():
    result = pipeline(use_score_scaling=True, use_score_norm=True)(scored([1.0, 9.0, 3.0], [2, 0, 3]))
    assert_close(totals(result), [-(0.5**0.5), 0, 0.5**0.5])
    assert result[0]["token_level_rewards"].nonzero().tolist() == [[0, 1], [2, 2]]


def test_the_greedy_baseline_is_clipped_like_the_scores():
    batch = scored([5.0, -5.0]) | {"reward_baselines": torch.tensor([4.0, 0.5])}
    columns, _ = pipeline("remax", score_clip=1.0)(batch)
    assert_close(columns["advantages"][:, 0], [0, -1.5])


def test_whitening_gives_unit_variance_and_keeps_the_mean():
    batch = scored([1.0, 7.0], [3, 5])
    columns, _ = pipeline("reinforce_plus_plus", whiten_rewards=True)(batch)
    rewards = columns["token_level_rewards"][batch["response_mask"].bool()]
    assert_close(torch.stack([rewards.mean(), rewards.std()]), [1, 1])


def test_the_kl_is_charged_per_token_and_its_weight_adapts():
    control = KLControlConfig(type="adaptive", kl_coef=0.1, horizon=10, target_kl=0.45)
    charged, batch = pipeline(use_kl_in_reward=True, kl_ctrl=control), scored([1.0, 0.0], [2, 4])
    assert_close(totals(charged(batch)), [1 - 0.1 * 0.5 * 2, -0.1 * 0.5 * 4])
    weight = 0.1 * (1 + (0.5 / 0.45 - 1) * 2 / 10)
    assert charged(batch)[1] == pytest.approx({"actor/reward_kl_penalty": 0.5, "actor/reward_kl_penalty_coeff": weight})


@pytest.mark.parametrize(
    ("kind", "kl", "responses", "weight"),
    [("fixed", 9, 5, 1), ("adaptive", 9, 5, 1.1), ("adaptive", 0, 5, 0.9), ("adaptive", 0, 500, 0.1)],
)
def test_the_controller_bounds_its_error_and_stays_positive(kind, kl, responses, weight):
    controller = KLController(KLControlConfig(type=kind, kl_coef=1.0, horizon=10))
    controller.update(kl, responses)
    assert controller.value == pytest.approx(weight)


def test_a_restored_pipeline_continues_exactly():
    keys = {"use_kl_in_reward": True, "kl_ctrl": KLControlConfig("adaptive", 0.1, 10), "use_score_scaling": True}
    first, second = pipeline(**keys), pipeline(**keys)
    first(scored([1.0, 5.0]))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    torch.testing.assert_close(second(scored([2.0, 0.0])), first(scored([2.0, 0.0])), atol=0, rtol=0)


def test_a_truncated_response_leaves_the_loss_but_stays_in_the_baseline():
    columns, _ = pipeline(mask_truncated=True)(scored([1.0, -1.0], [3, 8]))
    assert columns["response_mask"].sum(-1).tolist() == [3, 0]
    assert columns["advantages"][:, 0].tolist() == [2, 0]


def test_a_rejected_token_still_passes_its_reward_back():
    batch = scored([1.0]) | {"reward_baselines": torch.zeros(1)}
    batch["rollout_log_probs"][0, 1] = -5
    correction = RolloutCorrectionConfig(rollout_rs="token_k1", rollout_rs_threshold=2.0)
    columns, _ = pipeline("remax", rollout_correction=correction)(batch)
    assert columns["response_mask"][0, :2].tolist() == [1, 0]
    assert columns["advantages"][0, :2].tolist() == [1, 0]


def test_bypass_mode_needs_no_old_log_prob_pass():
    bypass = pipeline(use_kl_in_reward=True, rollout_correction=RolloutCorrectionConfig(bypass_mode=True))
    batch = scored([1.0, 0.0])
    del batch["old_log_probs"]
    assert torch.equal(bypass(batch)[0]["old_log_probs"], batch["rollout_log_probs"])
