import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hybridrl import algorithms
from tests.runs import Run, overrides
from tests.tiny import save_tiny

RECIPES = Path(__file__).parents[2] / "recipe"
NAMES = sorted(path.parent.name for path in RECIPES.glob("*/main.py"))


def small(folder, model, *settings):
    return [word for word in overrides(folder, model, settings) if not word.startswith("algorithm.adv_estimator=grpo")]


@pytest.mark.parametrize("name", NAMES)
def test_each_recipe_trains(tmp_path, tiny, execute, name):
    own = {
        "dapo": ["algorithm.overlong_buffer.len=2"],
        "self_correct": ["data.max_prompt_length=256"],
        "prime": ["data.gen_batch_size=7", "prm.optim.lr=1e-3"],
        "distill": [f"ref.model.path={save_tiny(tmp_path / 't', 'qwen3')}", f"data.val_files={tmp_path}/rows.jsonl"],
    }
    execute(name, small(tmp_path, tiny(), "trainer.total_training_steps=3", *own.get(name, [])))
    result = Run(tmp_path)
    assert len(result.series("actor/grad_norm")) == 3 and min(result.series("actor/grad_norm")) > 0
    if name == "prime":
        assert result.series("prm/loss")[0] == pytest.approx(math.log(2)) and result.weights("prm")
    if name == "distill":
        before, after = result.series("val-core/letters/reward/mean@1")
        assert before < after < 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_after(2)
def test_each_large_launch_is_a_valid_config(tmp_path, execute, capsys, name):
    (tmp_path / "python").write_text('#!/bin/sh\nshift; printf "%s\\n" "$@"\n')  # Shows the arguments that it is given.
    (tmp_path / "python").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TRAIN": "a.parquet", "VAL": "b.parquet", "REWARD_MODEL": "rm"}
    arguments = subprocess.check_output([RECIPES / name / "run_large.sh", "trainer.dry_run=true"], env=env, text=True)
    execute(name, arguments.splitlines())
    assert "mini-batch" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fork_of_the_template_trains_on_two_ray_workers(tmp_path, tiny):
    fork = Path(shutil.copytree(RECIPES / "template", tmp_path / "mine"))
    (fork / "my_loss.py").write_text(
        "import os\n"
        "from hybridrl.algorithms import agg_loss, kl_penalty, masked_mean, register_policy_loss\n"
        "@register_policy_loss('mine')\n"
        "def mine(log_prob, advantages, response_mask, loss_agg_mode, config, **_):\n"
        "    loss = agg_loss(-advantages * log_prob, response_mask, loss_agg_mode, **config.global_batch_info)\n"
        "    mean = masked_mean(kl_penalty(advantages, 0, 'from_the_script'), response_mask)\n"
        "    return loss, {'mine/advantage': mean, 'mine/rank': int(os.environ['RANK'])}\n"
    )
    estimator = "import my_loss\nregister_adv_est('seven')(lambda response_mask: (7.0 * response_mask,) * 2)\n"
    estimator += "import hybridrl.algorithms as a\na.KL_ESTIMATORS.register('from_the_script', lambda p, q: p - q)\n"
    (fork / "main.py").write_text((fork / "main.py").read_text().replace("if __name__", estimator + "if __name__"))
    settings = [
        "algorithm.adv_estimator=seven",
        "actor.policy_loss.loss_mode=mine",
        "trainer.launcher=ray",
        "trainer.n_gpus_per_node=2",
    ]
    subprocess.run([sys.executable, fork / "main.py", *small(tmp_path, tiny(), *settings)], cwd=tmp_path, check=True)
    result = Run(tmp_path)
    assert result.series("mine/advantage") == pytest.approx([7, 7])
    assert {0 < share < 1 for share in result.series("mine/rank")} == {True}
    assert any(change.any() for change in result.change(tiny()).values())


def test_sppo_against_a_loop(execute):
    recipe, uids = execute("sppo"), np.array(list("abaab"))
    scores, mask = [1.0, 0.0, 3.0, 1.0, 2.0], torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 1], [1, 1, 0], [1, 1, 1]])
    rewards = torch.nn.functional.pad(torch.tensor(scores)[:, None], (0, 2))
    assert recipe["win_rate"](rewards, mask, uids)[0][:, 0].tolist() == pytest.approx(
        [-1 / 6, -1 / 4, 1 / 3, -1 / 6, 1 / 4]
    )
    advantages, _ = recipe["win_rate"](rewards, mask, uids, temperature=1.0)
    old, new = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    expected = 0
    for i in range(5):
        win = np.mean([1 / (1 + math.exp(scores[j] - scores[i])) for j in range(5) if uids[j] == uids[i]])
        expected += (sum(float(new[i, t] - old[i, t]) for t in range(3) if mask[i, t]) - 4 * (win - 0.5)) ** 2 / 5
    loss, _ = recipe["sppo_loss"](
        old, new, advantages, mask, "seq-mean-token-mean", algorithms.ActorLossConfig(), eta=4
    )
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_prime_against_a_loop(execute):
    recipe, uids, lengths = execute("prime"), np.array(list("abaab")), [2, 1, 3, 2, 3]
    ratio = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    actual = recipe["process_returns"](ratio, torch.arange(3) < torch.tensor(lengths)[:, None], uids)
    rows = [ratio[i, :n].tolist() for i, n in enumerate(lengths)]
    scale = max(abs(sum(row[t:])) for row in rows for t in range(len(row)))
    for i, row in enumerate(rows):
        baseline = np.mean([np.mean(rows[j]) for j in range(5) if j != i and uids[j] == uids[i]])
        expected = [sum(r - baseline for r in row[t:]) / scale for t in range(3)]
        assert actual[i].tolist() == pytest.approx(expected, abs=1e-5)
    kept, _ = recipe["middling_first"](np.array(list("aabbccdd")), torch.tensor([0.0, 0, 1, 0, 1, 1, 0, 1]), 2, None)
    assert kept.tolist() == [2, 3, 6, 7]
