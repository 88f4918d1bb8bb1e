import math
from collections import Counter

import cloudpickle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrl.algorithms import (
    ENTROPY_LOSSES,
    KL_ESTIMATORS,
    POLICY_LOSSES,
    ActorLoss,
    ActorLossConfig,
    CriticLossConfig,
    ValueLoss,
    agg_loss,
    kl_penalty,
    masked_mean,
    register_policy_loss,
    update_verdict,
)
from hybridrl.algorithms.config import PolicyLossConfig
from hybridrl.algorithms.masked import LOSS_AGG_MODES
from tests.algorithms.batches import assert_close, poisoned, positions, random_batch, seeds

LOSSES = POLICY_LOSSES.list_available()
EVERY_TERM = {"entropy_coeff": 0.1, "use_kl_loss": True, "kl_loss_coef": 0.2, "target_kl": 1.0}


def actor_loss(name="vanilla", args=None, **keys):
    policy_loss = PolicyLossConfig(loss_mode=name, loss_mode_args=args or {}, dro_beta=0.1)
    return ActorLoss(ActorLossConfig(policy_loss=policy_loss, **keys))


def objective(name, **keys):
    return ValueLoss(CriticLossConfig(**keys)) if name == "value" else actor_loss(name, **EVERY_TERM, **keys)


def accumulate(loss_fn, batch, parts=(slice(None),)):
    """Sum over micro-batches as an engine does, each cut to its own width."""
    mask = batch["response_mask"]
    info = {
        "dp_size": 1,
        "batch_num_tokens": int(mask.sum()),
        "global_batch_size": int(mask.any(-1).sum()),
        "loss_scale_factor": 16,
    }
    leaves = {name: batch["vpreds" if name == "values" else name].clone().requires_grad_() for name in loss_fn.outputs}
    totals = Counter()
    for rows in parts:
        width = int((mask[rows].any(0) * torch.arange(1, mask.shape[1] + 1)).max())
        columns = {name: batch[name][rows, :width] for name in loss_fn.columns if name in batch}
        loss, metrics = loss_fn({name: leaf[rows, :width] for name, leaf in leaves.items()}, columns, info)
        loss.backward()
        assert not any(value.requires_grad for value in metrics.values())
        totals.update(metrics | {"loss": loss.detach()})
    return dict(totals) | {f"grad/{name}": leaf.grad for name, leaf in leaves.items()}


@pytest.mark.parametrize("mode", LOSS_AGG_MODES)
@pytest.mark.parametrize("name", [*(name for name in LOSSES if not name.endswith("_cov")), "value"])
@settings(max_examples=4)
@given(seed=seeds, owners=st.lists(st.integers(0, 3), min_size=9, max_size=9))
def test_any_split_gives_the_same_gradient_and_metrics(name, mode, seed, owners):
    batch, loss_fn = random_batch(seed), objective(name, loss_agg_mode=mode)
    parts = [torch.tensor(owners) == part for part in range(4)]
    torch.testing.assert_close(accumulate(loss_fn, batch, parts), accumulate(loss_fn, batch), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["clip_cov", "kl_cov"])
def test_a_split_changes_only_which_tokens_a_covariance_loss_picks(name):
    batch, loss_fn = random_batch(1), actor_loss(name)
    split = accumulate(loss_fn, batch, [slice(0, 4), slice(4, 9)])["grad/log_probs"]
    different = ~torch.isclose(split, accumulate(loss_fn, batch)["grad/log_probs"])
    assert different.sum() <= 3  # one pick in each half, and one in the whole


@pytest.fixture
def careless():
    @register_policy_loss("careless")
    def careless(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights, k=1):
        terms = -k * advantages * (log_prob - old_log_prob).exp() * rollout_is_weights * response_mask
        per_row = (terms.sum(-1) / response_mask.sum(-1))[:, None].expand_as(terms)
        loss = agg_loss(per_row, response_mask, loss_agg_mode, **config.global_batch_info)
        return loss, {"actor/mine": (terms.sum() / response_mask.sum()).item()}

    yield
    POLICY_LOSSES.unregister("careless")


@pytest.mark.usefixtures("careless")
@pytest.mark.parametrize("name", [*LOSSES, "value", "careless"])
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_masked_junk_and_empty_rows_change_nothing(name, junk):
    batch, loss_fn = random_batch(3), objective(name, loss_agg_mode="seq-mean-token-mean")
    batch["response_mask"][7:] = 0
    expected = accumulate(loss_fn, batch, [slice(0, 7)])
    torch.testing.assert_close(accumulate(loss_fn, poisoned(batch, junk), [slice(0, 8), slice(8, 9)]), expected)


@pytest.mark.parametrize("name", [*LOSSES, "value"])
def test_a_mini_batch_without_tokens_has_no_loss(name):
    batch = random_batch(0)
    batch["response_mask"].zero_()
    assert not any(value.any() for value in accumulate(objective(name), batch).values())


@pytest.mark.parametrize("name", [*LOSSES, "value"])
def test_no_loss_reads_a_value_back_to_the_host(name):
    # Meta tensors have no values, so any such read raises.
    batch = {key: value.to("meta") for key, value in random_batch(0).items() if torch.is_tensor(value)}
    loss, _ = objective(name)(batch, batch, {"batch_num_tokens": 9})
    assert loss.is_meta


@pytest.mark.parametrize("mode", LOSS_AGG_MODES)
@pytest.mark.parametrize("name", [name for name in LOSSES if POLICY_LOSSES.has_trait(name, "skips_zero_advantage")])
def test_skipping_rows_without_advantage_keeps_the_gradient(name, mode):
    batch, loss_fn = random_batch(5), actor_loss(name, loss_agg_mode=mode)
    batch["advantages"][:4] = 0
    whole, skipped = accumulate(loss_fn, batch), accumulate(loss_fn, batch, [slice(4, 9)])
    assert loss_fn.skips_zero_advantage
    assert_close(skipped["loss"], whole["loss"])
    assert_close(skipped["grad/log_probs"], whole["grad/log_probs"])


@pytest.mark.usefixtures("careless")
def test_rows_are_not_skipped_when_any_term_reads_them():
    assert not any(actor_loss(name).skips_zero_advantage for name in ("dro", "clip_cov", "kl_cov", "careless"))
    for key, value in {"entropy_coeff": 0.1, "use_kl_loss": True, "target_kl": 0.1, "ratio_threshold": 2}.items():
        assert not actor_loss(**{key: value}).skips_zero_advantage


@pytest.mark.parametrize("kl_type", ["k3", "full"])
def test_the_terms_add_up(kl_type):
    batch = random_batch(0)
    loss_fn, mask = actor_loss(kl_loss_type=kl_type, **EVERY_TERM), batch["response_mask"]
    kl = batch["kl"] if kl_type == "full" else kl_penalty(batch["log_probs"], batch["ref_log_prob"], "k3")
    policy = accumulate(actor_loss(), batch)["loss"]
    expected = policy - 0.1 * masked_mean(batch["entropy"], mask) + 0.2 * masked_mean(kl, mask)
    assert_close(accumulate(loss_fn, batch)["loss"], expected)
    assert ("kl" in loss_fn.outputs) == (kl_type == "full") == ("ref_log_prob" not in loss_fn.columns)


def test_without_old_log_probs_the_gradient_is_reinforce():
    batch = random_batch(0)
    del batch["old_log_probs"], batch["rollout_is_weights"]
    gradient = accumulate(actor_loss(loss_agg_mode="token-sum"), batch)["grad/log_probs"]
    assert_close(gradient, -batch["advantages"] * batch["response_mask"])


def test_a_configured_scale_factor_beats_the_engines_and_the_critic_follows_the_actor():
    batch, mode = random_batch(0), "seq-mean-token-sum-norm"
    configured = actor_loss(loss_agg_mode=mode, loss_scale_factor=4)
    assert_close(accumulate(configured, batch)["loss"], 4 * accumulate(actor_loss(loss_agg_mode=mode), batch)["loss"])
    assert configured.config.global_batch_info == {}
    inherited, own = ValueLoss(CriticLossConfig(), configured.config), ValueLoss(CriticLossConfig(loss_agg_mode=mode))
    assert_close(accumulate(inherited, batch)["loss"], 4 * accumulate(own, batch)["loss"])


@pytest.mark.usefixtures("careless")
def test_registered_functions_travel_with_the_loss():
    KL_ESTIMATORS.register("mine", lambda logprob, ref_logprob, value: logprob * 0 + value)
    ENTROPY_LOSSES.register("mine", lambda entropy, value, **_: (entropy.sum() * 0 + value, {}))
    try:
        keys = {"kl_loss_type": "mine+", "kl_loss_type_args": {"value": 5}}
        keys |= {"entropy_loss_type": "mine", "entropy_loss_type_args": {"value": 7}}
        shipped = cloudpickle.dumps(actor_loss("careless", {"k": 2}, **EVERY_TERM, **keys))
    finally:
        KL_ESTIMATORS.unregister("mine")
        ENTROPY_LOSSES.unregister("mine")
    batch = random_batch(0)
    policy = accumulate(actor_loss("careless"), batch)["loss"]
    assert_close(accumulate(cloudpickle.loads(shipped), batch)["loss"], 2 * policy - 0.1 * 7 + 0.2 * 5)


@given(seed=seeds)
def test_the_value_loss_is_the_worse_of_the_clipped_and_plain_errors(seed):
    batch = random_batch(seed)
    errors = []
    for row, written in enumerate(positions(batch)):
        for t in written:
            new, old, target = (batch[key][row, t].item() for key in ("vpreds", "values", "returns"))
            errors.append(max((new - target) ** 2, (min(max(new, old - 0.3), old + 0.3) - target) ** 2))
    loss = accumulate(ValueLoss(CriticLossConfig(cliprange_value=0.3, vf_coef=0.1)), batch)["loss"]
    assert_close(loss, 0.1 * 0.5 * sum(errors) / len(errors))


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({}, "step"),
        ({"target_kl": 0.21, "ratio_threshold": 2.1}, "step"),
        ({"ratio_threshold": 1.9}, "skip"),
        ({"target_kl": 0.2, "ratio_threshold": 1.9}, "stop"),
    ],
)
def test_the_guards_decide_from_summed_metrics(keys, verdict):
    batch, loss_fn = random_batch(0), actor_loss(**keys)
    batch["log_probs"] = batch["old_log_probs"] + math.log(2)  # ratio 2, so the KL estimate is 1 - log 2 = 0.307
    assert update_verdict(loss_fn.config, accumulate(loss_fn, batch, [slice(0, 3), slice(3, 9)])) == verdict
