"""What verl's recipes import."""

import importlib
import json

import numpy as np
import pytest
import torch

from hybridrl import DataProto, algorithms
from hybridrl.algorithms import ADV_ESTIMATORS
from hybridrl.config import ConfigError, load_config


@pytest.mark.slow
def test_the_further_launches_load_with_their_meaning_or_are_refused_with_their_reason(shared):
    loaded, refused = {}, {}
    for number, line in enumerate((shared / "reference" / "launches-more.jsonl").read_text().splitlines()):
        try:
            loaded[number] = load_config(json.loads(line))
        except ConfigError as error:
            refused[number] = str(error)
    reasons = {24: "multi-token", 34: "rollout.n=1", 40: "collabllm"}
    assert list(refused) == list(reasons) and all(reasons[number] in refused[number] for number in reasons)
    turbo, veomni, sapo = (loaded[number].actor_rollout_ref.actor for number in (15, 22, 36))
    assert (turbo.strategy, turbo.fsdp_config.fsdp_size, sapo.tau_neg) == ("fsdp2", 16, 1.05)
    assert (veomni.strategy, veomni.fsdp_config.fsdp_size, veomni.fsdp_config.param_offload) == ("fsdp2", 16, True)
    assert loaded[25].distillation.alone and loaded[25].distillation.enable_resource_pool


def test_null_is_taken_for_a_key_of_a_section_that_is_off():
    base = ["data.train_files=a.jsonl", "actor_rollout_ref.model.path=m", "algorithm.algorithm_type=grpo"]
    keys = "critic.ppo_mini_batch_size", "reward_model.model.path", "distillation.teacher_key"
    assert load_config([*base, *(f"{key}=null" for key in keys)]).loaded == load_config(base).loaded
    with pytest.raises(ConfigError, match=r"critic\.ppo_mini_batch_size"):
        load_config([*base, "algorithm.algorithm_type=ppo", f"{keys[0]}=null"])


def test_a_batch_comes_back_from_a_tensordict():
    others = {"uid": ["a", "b"], "chat": [[{"role": "user"}], [{"role": "tool"}]]}
    batch = DataProto.from_dict({"x": torch.eye(2)}, others, {"temperature": 0.5})
    tensors = batch.to_tensordict()
    assert list(tensors["uid"]) == ["a", "b"] and tensors[1]["x"].tolist() == [0, 1] and tensors["temperature"] == 0.5
    back = DataProto.from_tensordict(tensors)
    assert torch.equal(back["x"], batch["x"]) and back.meta_info == batch.meta_info
    assert {name: back[name].tolist() for name in others} == others


def test_the_estimators_have_verls_names_and_arguments():
    assert all(member in ADV_ESTIMATORS for member in algorithms.AdvantageEstimator)
    rewards, mask, index = torch.tensor([[0.0, 1], [0, 3]]), torch.ones(2, 2), np.array(["a", "a"])
    advantages, _ = algorithms.compute_rloo_outcome_advantage(rewards, mask, index, 1e-6, config=None, unused=1)
    assert advantages.tolist() == [[-2, -2], [2, 2]]
    _, returns = algorithms.compute_gae_advantage_return(rewards, 0 * rewards, mask, gamma=0.5, lam=1)
    assert returns.tolist() == [[0.5, 1], [1.5, 3]]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("gsm8k.compute_score", ("#### 1,200", "1200"), 1),
        ("gsm8k.compute_score", ("#### 3", "4", "strict", 0.1), 0.1),
        ("gsm8k.compute_score", ("It is 4.", "4", "strict", 0.1), 0),
        ("gsm8k.compute_score", ("3 and 1 are 4.", "4", "flexible"), 1),
        ("gsm8k.compute_score", ("No idea", "4", "flexible", 0.1), 0),
        ("math_reward.compute_score", (r"\boxed{\frac12}", "0.5"), 1),
        ("math_reward.last_boxed_only_string", (r"\boxed{1} \boxed{{2}}.",), r"\boxed{{2}}"),
        ("math_reward.is_equiv", ("1", "2"), False),
        ("math_dapo.compute_score", ("Answer: 7", "7"), {"score": 1, "acc": True, "pred": "7"}),
        ("math_verify.compute_score", ("The answer is 7", "7"), 1),
        ("prime_math.compute_score", (r"\boxed{7}", "8"), (False, True, "7")),
        ("math_batch.compute_score_batched", ("ab", [r"\boxed{1}", "1"], ["1", "1"], [{}, {}]), [1, 0]),
        ("geo3k.compute_score", (r"<think>a</think>\boxed{3}", "4"), 0.1),
        ("geo3k.compute_score", ("4", "4", False, 0.5), 0.5),
        ("search_r1_like_qa_em.compute_score", ("<answer>Rome</answer>", {"target": ["rome"]}), 1),
        ("search_r1_like_qa_em.compute_score", ("<answer>Bonn</answer>", {"target": ["rome"]}, "strict", 0.2), 0.2),
        ("search_r1_like_qa_em.compute_score", ("Bonn", {"target": ["rome"]}, "strict", 0.2), 0),
    ],
)
def test_the_scorers_have_verls_modules_and_arguments(name, arguments, expected):
    pytest.importorskip("math_verify")
    module, function = name.split(".")
    assert getattr(importlib.import_module(f"hybridrl.reward.reward_score.{module}"), function)(*arguments) == expected
