import sqlite3

import pytest

from hybridrl.errors import HybridRLError

OWN = """
from skyrl_gym.envs.base_text_env import BaseTextEnv

class Twice(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.config, self.truth = env_config, extras["reward_spec"]["ground_truth"]

    def init(self, prompt):
        return [{"role": "system", "content": self.truth}, *prompt], {}

    def step(self, action):
        self.turns += 1
        seen = [{"role": "user", "content": action}]
        return {"observations": seen, "reward": self.config.pay * self.turns, "done": self.turns == 2, "metadata": {}}

    def close(self):
        with open(self.config.log, "a") as log:
            log.write("x")
"""


def row(env, **more):
    prompt = [{"role": "user", "content": "Say ab"}]
    return {"prompt": prompt, "env_class": env, "reward_spec": {"method": "rule", "ground_truth": "4"}} | more


def test_skyrl_s_rows_train_each_in_its_own_environment(envs):
    rows = [row("gsm8k"), row("gsm8k_multi_turn", extra_info={"max_turns": 2})]
    metrics = envs.play(
        "skyrl_gym", "data.max_response_length=512", "rollout.task_sets.unknown.max_new_tokens=20", rows=rows
    )
    assert [len(envs.said(row, "assistant")) for row in range(4)] == [1, 1, 2, 2]
    assert "final numeric answer" in envs.given(2) and metrics["agent/env/steps/mean"] == 1


def test_an_environment_gets_its_config_and_the_run_s_limit_of_turns(envs):
    (folder := envs.folder / "spider/database/shop").mkdir(parents=True)
    sqlite3.connect(folder / "shop.sqlite").execute("CREATE TABLE items (name)").connection.close()
    rows = [row("text2sql", db_id="shop", data="spider"), row("gsm8k")]
    kwargs = f"{{text2sql:{{db_path:'{envs.folder}'}}}}"
    settings = "rollout.multi_turn.max_assistant_turns=2", "rollout.task_sets.unknown.max_new_tokens=20"
    envs.play("skyrl_gym", *settings, "data.max_response_length=768", rows=rows, env_kwargs=kwargs)
    assert envs.scores == [-1, -1, 0, 0] and "<observation>" in envs.given(0)  # Its penalty for a wrong format.


def test_a_class_gets_actions_up_to_their_stop_string_and_rewards_each_turn(envs):
    env, log = f"'{envs.file('twice.py', OWN)}:Twice'", envs.folder / "closed"
    rows = [{"prompt": "Say ab", "answer": "d"}] * 2
    envs.play("skyrl_gym", rows=rows, env=env, env_kwargs=f"{{pay:0.5,log:'{log}'}}", stop="'</thi'")
    assert envs.said(0, "system") == ["d"] and envs.said(0, "user")[1].endswith("</thi")
    scores = envs.batch["token_level_scores"][0]
    assert scores[scores != 0].tolist() == [0.5, 1] and log.read_text() == "xxxx"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "gsm8"}, r"skyrl_gym\.env: .*Did you mean gsm8k\?"),
        ({"env": "search", "env_kwargs.top": 2}, r"skyrl_gym\.env_kwargs: .*'top'"),
        ({"env": "lcb"}, r"no sandbox.*skyrl_gym\.run_code=true"),
        ({"env": "gsm8k"}, r"makes no tasks of its own\. Set data\.train_files"),
    ],
)
def test_mistakes_are_refused_at_start_up(envs, arguments, message):
    with pytest.raises(HybridRLError, match=message):
        envs.prompts("skyrl_gym", **arguments)


def test_a_row_cannot_name_code_to_import(envs):
    env = f"{envs.file('twice.py', OWN)}:Twice"
    with pytest.raises(HybridRLError, match=r"rows\.jsonl.*'env_class': there is no environment"):
        envs.play("skyrl_gym", rows=[row(env)] * 2)
