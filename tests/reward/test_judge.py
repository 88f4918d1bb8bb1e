import asyncio
import math
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hybridrl import DataProto
from hybridrl.reward import REWARD_MANAGERS, RewardError, chat_client
from hybridrl.reward.config import JudgeConfig, RewardConfig
from tests.http_server import serving
from tests.runs import train


def reply(text):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}}]}


def response_in(body):
    return re.search(r"(?s)<response>\n(.*)\n</response>", body["messages"][0]["content"])[1]


def batch_of(responses):
    columns = {"raw_prompt": "Q", "reward_model": {"ground_truth": "secret"}, "origin": "rows, line 1"}
    return DataProto.from_dict({}, {k: [v] * len(responses) for k, v in columns.items()} | {"response_text": responses})


def judge(url, responses, on_failure="skip", **options):
    config = RewardConfig(on_failure=on_failure, judge=JudgeConfig(url=url, max_retries=2, **options))
    with closing(REWARD_MANAGERS.get("judge")(config, set())) as manager:
        return manager(batch_of(responses)).scores


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        ("It says Score: 10, which is wrong.\n**Score:** 2.5", 0.25),
        ("score = 0", 0),
        ("Score: 7/10", 0.7),
        ("Score: 3 (maximum score: 10)", 0.3),
        *[(nonsense, math.nan) for nonsense in ("I like it.", "Score: 11", "Score: -1", "", None)],
    ],
)
def test_an_unreadable_verdict_is_a_failure_and_not_a_zero(verdict, score):
    with serving(lambda *_: reply(verdict)) as url:
        assert judge(url, ["a"]) == pytest.approx([score], nan_ok=True)
        if verdict and math.isnan(score):
            with pytest.raises(RewardError, match="The judge failed on rows, line 1: its verdict has no score"):
                judge(url, ["a"], "raise")


def test_a_verdict_that_was_cut_off_is_not_read():
    cut = {"choices": [{"message": {"content": "The response says:\nScore: 10"}, "finish_reason": "length"}]}
    with serving(lambda *_: (200, cut)) as url:
        assert math.isnan(judge(url, ["Score: 10"])[0])


def test_it_asks_at_once_up_to_its_limit_and_once_for_equal_responses(monkeypatch):
    monkeypatch.setenv("HYBRIDRL_CHAT_API_KEY", "hush")
    together, asked = threading.Barrier(3, timeout=20), []

    def answer(body, headers):
        asked.append((response_in(body), headers["Authorization"]))
        together.wait()
        return reply(f"Score: {len(asked)}")

    with serving(answer) as url:
        scores = judge(url, ["a", "b", "a", "c", "d", "e", "{ground_truth}"], max_concurrent=3)
    assert sorted(asked) == [(text, "Bearer hush") for text in (*"abcde", "{ground_truth}")]
    assert min(scores) == 0.3


def test_its_limit_holds_over_all_calling_threads():
    running, most = [], []

    def answer(body, _):
        running.append(None)
        most.append(len(running))
        time.sleep(0.02)
        running.pop()
        return reply(f"Score: {response_in(body)}")

    with serving(answer) as url, ThreadPoolExecutor(8) as threads:
        config = RewardConfig(judge=JudgeConfig(url=url, max_concurrent=2))
        with closing(REWARD_MANAGERS.get("judge")(config, set())) as manager:
            scores = list(threads.map(lambda n: manager(batch_of([str(n)])).scores, range(8)))
    assert scores == [[n / 10] for n in range(8)] and max(most) <= 2


def test_it_keeps_to_its_rate_and_to_the_servers_wish_and_gives_up_on_a_wrong_key(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(chat_client.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    with serving(lambda *_: reply("Score: 1")) as url:
        judge(url, list("abc"), requests_per_minute=1)
    assert [round(wait / 60) for wait in waits] == [0, 1, 2]
    answers = [(429, "", {"Retry-After": "50"}), reply("Score: 1"), (401, "")]
    with serving(lambda *_: answers.pop(0)) as url:
        assert judge(url, ["a"]) == [0.1] and round(waits[-1], -1) == 50
        with pytest.raises(RewardError, match="answered 401"):
            judge(url, ["a"], "raise")


def test_a_judge_that_answers_429_or_nonsense_neither_stalls_nor_spoils_a_run(tmp_path, tiny):
    tries = Counter()

    def answer(body, _):
        tries[text := response_in(body)] += 1
        if tries[text] < 3:
            return (429, "slow down") if tries[text] == 1 else (200, "<html>")
        return reply("Hm." if len(text) % 3 == 0 else f"Score: {5 + len(text) % 3}")

    with serving(answer) as url:
        run = train(
            tmp_path, tiny(), "reward.reward_manager.name=judge", f"reward.judge.url='{url}'", "reward.on_failure=skip"
        )
    assert sum(run.series("reward/failed")) > 0 and min(run.series("critic/score/min")) == pytest.approx(0.6)
