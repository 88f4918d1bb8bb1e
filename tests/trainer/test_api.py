"""Training from Python."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import hybridrl
from hybridrl.config import ConfigError, load_config
from hybridrl.reward import RewardError
from tests.agent.caller import caller_tokenizer, save_caller
from tests.replay import load
from tests.runs import Recording, train
from tests.tiny import tiny_tokenizer
from tests.trainer.supervised.runs import CHATS, PAIRS, assistant, fit, user

ROWS = [{"prompt": f"Say {'ab' * i}", "data_source": "flat" if i % 3 == 1 else "letters"} for i in range(12)]
HERE = {"trainer": {"launcher": "inline", "device": "cpu"}, "actor_rollout_ref.model.compute_dtype": "float32"}
# As `tests.runs.overrides`.
RL = HERE | {
    "data": {"train_batch_size": 5, "max_response_length": 8, "max_prompt_length": 64},
    "actor_rollout_ref.rollout": {"n": 3, "stop_token_ids": tuple(range(3, 21))},
    "actor_rollout_ref.actor.optim": {"optimizer": "SGD", "lr": 0.05},
    "trainer.total_training_steps": 2,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def letters(completions, data_source, **_):
    shares = (sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions)
    return [None if source == "flat" else share / 2 for source, share in zip(data_source, shares, strict=True)]


def flat(data_source):
    return 0.1 if data_source == "flat" else None


def same(result, run):
    weights = result.load_model().state_dict()
    return all(torch.allclose(weights[name], weight, atol=1e-6) for name, weight in run.weights().items())


@pytest.mark.parametrize("form", ["list", "pandas", "datasets"])
def test_it_is_the_command_lines_run(tmp_path, tiny, form):
    if form == "pandas":
        form = pytest.importorskip(form).DataFrame
    else:
        form = list if form == "list" else pytest.importorskip(form).Dataset.from_list
    model = load(tiny()) if form is list else tiny()
    result = hybridrl.train(model, form(ROWS), reward_funcs=[letters, flat], reward_weights=[2, 1], config=RL)
    assert same(result, train(tmp_path / "cli", tiny())) and not same_weights(result.load_model(), load(tiny()))
    assert [record["step"] for record in result.metrics] == [1, 2]
    assert form is not list or same_weights(model, load(tiny()))


def same_weights(model, other):
    return all(torch.equal(a, b) for a, b in zip(model.parameters(), other.parameters(), strict=True))


def test_a_callback_sees_everything_and_stops_a_run_that_then_resumes(tiny):
    events = []

    def watch(event):
        events.append((event.kind, event.step))
        return event.kind == "validation" and event.step == 1

    def go(*callbacks, **more):
        config = RL | {"trainer.test_freq": 1, "trainer.total_training_steps": 3} | more
        held_out = {"few": ROWS[:2]}
        model = load(tiny())
        return hybridrl.train(
            model, ROWS, eval_dataset=held_out, reward_funcs=letters, callbacks=callbacks, config=config
        )

    name = {"trainer.experiment_name": "mine"}
    assert go(watch, **name).metrics[-1]["step"] == 1
    assert events == [("validation", 0), ("step", 1), ("save", 1), ("validation", 1)]
    resumed, whole = go(watch, **name), go()
    assert events[4] == ("step", 2) and resumed.folder != whole.folder
    assert same_weights(resumed.load_model(), whole.load_model())


def test_trls_own_rewards_work_and_nan_does_not_apply(tiny):
    get_soft_overlong_punishment = pytest.importorskip("trl.rewards").get_soft_overlong_punishment

    def unknown(completions, **_):
        return [float("nan")] * len(completions)

    functions, weights = [get_soft_overlong_punishment(8, 4), unknown], np.array([2.0, 1.0])
    record = hybridrl.train(tiny(), ROWS, reward_funcs=functions, reward_weights=weights, config=RL).metrics[0]
    assert (record["critic/score/min"], record["response_length/max"]) == (-2, 8)


def test_a_resume_notices_another_value_in_a_closure(tiny):
    def go(factor):
        config = RL | {"trainer.experiment_name": "mine", "trainer.total_training_steps": factor}
        hybridrl.train(tiny(), ROWS, reward_funcs=lambda solution_str: factor * len(solution_str), config=config)

    go(1)
    with pytest.raises(hybridrl.errors.HybridRLError, match="reward"):
        go(2)


def test_a_reward_model_cuts_long_pairs_and_scores_a_padded_batch(tiny):
    config = HERE | {"data": {"max_length": 40, "truncation": "right", "train_batch_size": 6}}
    result = hybridrl.rm(tiny(pad_token_id=None), PAIRS, config=config)
    assert result.metrics[0]["train/trained_tokens"] == 12
    assert result.load_model()(**tiny_tokenizer()(["a", "bc"], padding=True, return_tensors="pt")).logits.shape == (
        2,
        1,
    )


def test_a_model_is_there_though_the_checkpoint_holds_none(tiny):
    config = RL | {"actor_rollout_ref.model.lora_rank": 2, "actor_rollout_ref.actor.optim.lr": 1.0}
    result = hybridrl.train(tiny(), ROWS, tokenizer=tiny_tokenizer(), reward_funcs=letters, config=config)
    assert not same_weights(result.load_model(), load(tiny()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward_weights": [1, 2]}, "for each of the 1 functions"),
        ({"reward_funcs": "some/model"}, "takes functions, not str"),
        ({"train_dataset": []}, "has no rows"),
        ({"train_dataset": iter(ROWS)}, "make a list of a stream"),
        ({"train_dataset": [{"prompt": object()}]}, "Row 1 of the dataset"),
        ({"model": 3}, "not a int"),
        ({"config": RL | {"trainer.sead": 1}}, "Did you mean trainer.seed"),
        ({"config": RL | {"data.train_files": "other.jsonl"}}, "given twice"),
        ({"config": RL | {"custom_reward_function.path": __file__}}, "Give only one"),
        ({"reward_funcs": lambda completions, **_: [1]}, "must return a list of 15 scores"),
        ({"reward_funcs": lambda answer: 1}, "cannot be called"),
    ],
)
def test_a_mistake_is_named(tiny, arguments, message):
    with pytest.raises((ConfigError, RewardError), match=message):
        hybridrl.train(**{"model": tiny(), "train_dataset": ROWS, "reward_funcs": letters, "config": RL} | arguments)


def test_a_dictionary_gives_the_config_that_words_do():
    words = ["data.train_files=[a.jsonl]", "actor_rollout_ref.model.path=m", "algorithm.algorithm_type=grpo"]
    given = {"data": {"train_files": ["a.jsonl"]}, "actor_rollout_ref.model": {"path": "m"}}
    assert load_config(given | {"algorithm.algorithm_type": "grpo"}).loaded == load_config(words).loaded


@pytest.mark.parametrize(("method", "rows"), [("sft", CHATS), ("dpo", PAIRS)])
def test_supervised_runs_are_the_command_lines(tmp_path, tiny, method, rows):
    optim = {"optimizer": "SGD", "lr": 0.1, "weight_decay": 0, "clip_grad": 1e9}
    result = getattr(hybridrl, method)(tiny(), rows, config=HERE | {"optim": optim, "data.train_batch_size": 6})
    assert same(result, fit(tmp_path / "cli", tiny(), rows))


def test_a_reward_model_learns_and_scores_in_rl_as_transformers_does(tmp_path, tiny):
    pairs = [
        {
            "prompt": [user(f"Say {i}")],
            "chosen": [assistant("a" * (1 + i % 5))],
            "rejected": [assistant("7" * (1 + i % 4))],
        }
        for i in range(56)
    ]
    result = hybridrl.rm(tiny(), pairs[:48], eval_dataset=pairs[48:], config=HERE | {"optim.lr": 3e-3})
    before, after = (record["val-core/accuracy"] for record in result.metrics if "val-core/accuracy" in record)
    assert before < 0.6 and after == 1
    scorer, tokenizer = AutoModelForSequenceClassification.from_pretrained(result.model_path), tiny_tokenizer()

    @torch.no_grad()
    def score(chat):
        ids = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)["input_ids"]
        return scorer(torch.tensor([ids])).logits.item()

    margins = [score(pair["prompt"] + pair["chosen"]) - score(pair["prompt"] + pair["rejected"]) for pair in pairs[48:]]
    assert result.metrics[-1]["val-aux/margin"] == pytest.approx(sum(margins) / 8, rel=1e-3)
    keys = "enable=true", f"model.path={result.model_path}", "model.compute_dtype=float32"
    train(tmp_path / "rl", tiny(), *(f"reward_model.{key}" for key in keys), "reward.rule_weight=0", trainer=Recording)
    batch = Recording.seen
    chats = [
        [*prompt, assistant(text)] for prompt, text in zip(batch["raw_prompt"], batch["response_text"], strict=True)
    ]
    assert batch["token_level_scores"].sum(-1).tolist() == pytest.approx(list(map(score, chats)), abs=1e-3)


@pytest.mark.slow
def test_a_closure_is_a_tool_on_ray(tmp_path):
    calls, seen = tmp_path / "calls", []

    def double(x: int) -> int:
        """Twice a number."""
        calls.write_text(str(x))
        return 2 * x

    def reward(completions, **_):
        seen.extend(completions)
        return list(range(len(completions)))

    config = {"data": {"train_batch_size": 2, "max_response_length": 128}, "trainer.device": "cpu"}
    model, rows = save_caller(tmp_path / "caller") / "model", [{"prompt": [user("Say ab")]}] * 2
    hybridrl.train(model, rows, tokenizer=caller_tokenizer(), reward_funcs=reward, tools=[double], config=config)
    assert calls.exists() and any(message["role"] == "tool" for turns in seen for message in turns)


@pytest.mark.slow
def test_two_runs_in_a_jupyter_kernel_on_ray(tmp_path, tiny):
    from jupyter_client.manager import run_kernel

    config = {key: value for key, value in RL.items() if key != "trainer"} | {"trainer.device": "cpu"}
    cells = [
        "import hybridrl, json\nseen = []\nasync def long(completions, **_):\n"
        "    seen.append(len(completions))\n    return [len(text) for text in completions]",
        *[f"result = hybridrl.train({str(tiny())!r}, {ROWS}, reward_funcs=[long], config={config})"] * 2,
        "json.dump([seen, result.metrics[-1]['actor/grad_norm']], open('out.json', 'w'))",
    ]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with run_kernel(env=os.environ | {"PATH": path}) as kernel:
        for cell in cells:
            assert (reply := kernel.execute_interactive(cell, timeout=200)["content"])["status"] == "ok", reply
    seen, norm = json.loads((tmp_path / "out.json").read_text())
    assert seen == [15] * 4 and norm > 0
