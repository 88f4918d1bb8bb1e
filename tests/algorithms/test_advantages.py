import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from hybridrl.algorithms import (
    ADV_ESTIMATORS,
    AlgoConfig,
    estimate_advantages,
    estimator_inputs,
    get_adv_estimator_fn,
    masked_whiten,
    register_adv_est,
)
from hybridrl.errors import ConfigError, HybridRLError
from tests.algorithms.batches import assert_close, poisoned, positions, random_batch, seeds

ALL = ADV_ESTIMATORS.list_available()
GROUPED = [name for name in ALL if ADV_ESTIMATORS.has_trait(name, "needs_groups")]


def estimate(name, batch, **keys):
    return estimate_advantages(AlgoConfig(adv_estimator=name, **keys), index=batch["uid"], **batch)


def whitened(values, mask):
    chosen = values[mask.bool()].tolist()
    return (values - statistics.mean(chosen)) / math.sqrt(statistics.variance(chosen) + 1e-8) * mask


def outcome_batch(scores, uids, lengths):
    batch = random_batch(0, rows=len(scores), width=4)
    lengths = torch.tensor(lengths)[:, None]
    return batch | {
        "uid": np.array(list(uids), dtype=object),
        "response_mask": (torch.arange(4) < lengths).long(),
        "token_level_rewards": torch.tensor(scores)[:, None] * (torch.arange(4) == lengths - 1),
    }


# Each formula sees a row's score, its group's other scores, the lengths of both, and the whole batch's scores.
OUTCOME_FORMULAS = {
    "grpo": lambda r, rest, *_: (r - statistics.mean([r, *rest])) / (statistics.stdev([r, *rest]) + 1e-6),
    "grpo_passk": lambda r, rest, *_: max(r - max(rest), 0) / (statistics.stdev([r, *rest]) + 1e-6),
    "rloo": lambda r, rest, *_: r - statistics.mean(rest),
    "opo": lambda r, rest, lengths, _: r - np.dot([r, *rest], lengths) / max(sum(lengths), 1),
    "gpg": lambda r, rest, _, everyone: (r - statistics.mean([r, *rest])) * len(everyone) / np.count_nonzero(everyone),
}


@pytest.mark.parametrize("name", OUTCOME_FORMULAS)
@given(seed=seeds)
def test_outcome_estimators_follow_their_formulas(name, seed):
    batch = random_batch(seed)
    scores, lengths = batch["token_level_rewards"].sum(-1).tolist(), batch["response_mask"].sum(-1).tolist()
    expected = torch.zeros_like(batch["values"])
    for row, uid in enumerate(batch["uid"]):
        peers = [other for other, its_uid in enumerate(batch["uid"]) if its_uid == uid and other != row]
        if peers:
            group_lengths = [lengths[i] for i in (row, *peers)]
            expected[row] = OUTCOME_FORMULAS[name](scores[row], [scores[i] for i in peers], group_lengths, scores)
    assert_close(estimate(name, batch)[0], expected * batch["response_mask"])


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.9, 0.8), (0.9, 0.0)])
@given(seed=seeds)
def test_gae_sums_td_errors_across_tool_tokens(gamma, lam, seed):
    batch = random_batch(seed)
    expected = torch.zeros_like(batch["values"])
    for row, written in enumerate(positions(batch)):
        r, v = batch["token_level_rewards"][row, written].tolist(), [*batch["values"][row, written].tolist(), 0]
        errors = [r[i] + gamma * v[i + 1] - v[i] for i in range(len(written))]
        for i, t in enumerate(written):
            expected[row, t] = sum((gamma * lam) ** k * error for k, error in enumerate(errors[i:]))
    advantages, returns = estimate("gae", batch, gamma=gamma, lam=lam)
    assert_close(returns, (expected + batch["values"]) * batch["response_mask"])
    assert_close(advantages, whitened(expected, batch["response_mask"]))


def rewards_to_go(batch, gamma=1.0):
    returns = torch.zeros_like(batch["values"])
    for row, written in enumerate(positions(batch)):
        for i, t in enumerate(written):
            returns[row, t] = sum(gamma**k * batch["token_level_rewards"][row, u] for k, u in enumerate(written[i:]))
    return returns


@given(seed=seeds)
def test_returns_carry_across_tool_tokens(seed):
    batch = random_batch(seed)
    mask = batch["response_mask"]
    assert_close(estimate("reinforce_plus_plus", batch, gamma=0.9)[0], whitened(rewards_to_go(batch, 0.9), mask))
    assert_close(estimate("remax", batch)[0], (rewards_to_go(batch) - batch["reward_baselines"][:, None]) * mask)


def test_reinforce_plus_plus_baseline_centres_groups_then_whitens_tokens():
    batch = outcome_batch([1.0, 5.0, 0.0, 2.0], "abab", [1, 2, 3, 4])
    centred = torch.tensor([0.5, 1.5, -0.5, -1.5])[:, None].expand(4, 4)
    assert_close(estimate("reinforce_plus_plus_baseline", batch)[0], whitened(centred, batch["response_mask"]))


@given(seed=seeds)
def test_optimal_token_baseline_weights_peers_by_path_energy(seed):
    batch = random_batch(seed)
    written, returns = positions(batch), rewards_to_go(batch)
    energy = (1 - 2 * batch["old_log_probs"].exp() + batch["sum_pi_squared"]) * batch["rollout_is_weights"] ** 2
    expected = torch.zeros_like(returns)
    for row, uid in enumerate(batch["uid"]):
        group = np.flatnonzero(batch["uid"] == uid)
        if len(group) == 1 or sum(len(written[i]) for i in group) == 1:
            continue
        for t in written[row]:
            weights = {i: sum(energy[i, u] for u in written[i] if u <= t) for i in group if t in written[i]}
            baseline = sum(w * returns[i, t] for i, w in weights.items()) / sum(weights.values())
            expected[row, t] = returns[row, t] - (baseline if len(weights) > 1 else 0)
    assert_close(estimate("optimal_token_baseline", batch)[0], expected, atol=1e-5)


@given(seed=seeds)
def test_the_baseline_for_tools_lines_up_the_tokens_that_the_policy_wrote(seed):
    batch = random_batch(seed)
    closed_up = {name: torch.zeros_like(v) if v.ndim == 2 else v for name, v in batch.items()}
    for row, written in enumerate(positions(batch)):
        for name in (name for name, value in batch.items() if value.ndim == 2):
            closed_up[name][row, : len(written)] = batch[name][row, written]
    actual, expected = estimate("tir_optimal_token_baseline", batch), estimate("optimal_token_baseline", closed_up)
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found[batch["response_mask"] == 1], wanted[closed_up["response_mask"] == 1])


def test_gdpo_normalises_each_part_on_its_own():
    batch = outcome_batch([100.0, 300.0, 5.0, 5.0], "aabb", [1, 2, 3, 4])
    batch["reward_parts"] = [{"format": value} for value in (1, 0, 0, 0.1)]
    args = {"reward_keys": ["score", "format"], "reward_weights": [1, 3]}
    summed = torch.tensor([-1 + 3, 1 - 3, -3, 3.0])[:, None].expand(4, 4)
    assert_close(estimate("gdpo", batch, adv_estimator_args=args)[0], whitened(summed, batch["response_mask"]), 1e-4)
    with pytest.raises(HybridRLError, match=r"part 'acc' of every score, but one has \['format'\]"):
        estimate("gdpo", batch, adv_estimator_args={"reward_keys": ["acc"]})


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("score", [0.1, 1 / 3, -1e6 / 7])
def test_equal_rewards_give_exactly_zero(name, score):
    advantages, _ = estimate(name, outcome_batch([score] * 6, "aaaaaa", [1, 2, 3, 3, 2, 4]))
    assert not advantages.any()


@pytest.mark.parametrize("name", GROUPED)
def test_a_group_of_one_gets_zero(name):
    advantages, _ = estimate(name, outcome_batch([1.0, 0.7, 0.0], "aba", [1, 2, 3]))
    assert not advantages[1].any()
    assert advantages[0, 0] > 0


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=10)
@given(seed=seeds)
def test_row_order_and_masked_junk_change_nothing(name, seed):
    batch = random_batch(seed)
    expected = estimate(name, batch, gamma=0.9)
    assert_close(batch["token_level_rewards"], random_batch(seed)["token_level_rewards"], atol=0)
    order = np.random.default_rng(seed).permutation(9)
    for junk in (math.nan, -math.inf):
        shuffled = {key: value[order] for key, value in poisoned(batch, junk).items()}
        for actual, original in zip(estimate(name, shuffled, gamma=0.9), expected, strict=True):
            assert_close(actual, original[order])
            assert not actual[shuffled["response_mask"] == 0].any()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(("rows", "width"), [(9, 6), (9, 0), (0, 6)])
def test_a_batch_without_tokens_gives_zeros(name, rows, width):
    batch = {key: v[:rows, :width] if v.ndim == 2 else v[:rows] for key, v in random_batch(0).items()}
    batch["response_mask"] = torch.zeros(rows, width)
    assert_close(estimate(name, batch)[0], torch.zeros(rows, width))


def test_whitening_equal_values_does_not_amplify_rounding():
    assert not masked_whiten(torch.full((3, 7), 100.1), torch.ones(3, 7)).any()


def test_a_direct_call_reads_the_std_switch_from_the_config():
    batch = outcome_batch([1.0, 0.0], "aa", [1, 1])
    advantages, _ = get_adv_estimator_fn("grpo")(
        batch["token_level_rewards"],
        batch["response_mask"],
        batch["uid"],
        config=AlgoConfig(norm_adv_by_std_in_grpo=False),
    )
    assert advantages[:, 0].tolist() == [0.5, -0.5]


def test_a_users_estimator_gets_what_it_names_and_its_own_arguments():
    @register_adv_est("mine")
    def mine(values, gamma, scale, flat=False, **others):
        assert set(others) | {"response_mask"} == {"token_level_rewards", "response_mask", "index", "config"}
        return (values.sum(-1) if flat else values * gamma * scale), values

    batch = random_batch(0)
    try:
        assert estimator_inputs(AlgoConfig(adv_estimator="mine")) >= {"values", "gamma"}
        assert_close(estimate("mine", batch, gamma=0.5, adv_estimator_args={"scale": 4})[0], 2 * batch["values"])
        with pytest.raises(ConfigError, match="needs scale"):
            estimate("mine", batch)
        with pytest.raises(HybridRLError, match="shape"):
            estimate("mine", batch, adv_estimator_args={"scale": 1, "flat": True})
    finally:
        ADV_ESTIMATORS.unregister("mine")
