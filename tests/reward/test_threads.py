"""One pool or manager, called from several threads at once."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridrl.reward import RewardError, RewardManager, Rewards
from tests.reward.test_pool import ASYNC, PLAIN, values

FILES = """
    def held(mark, until):
        open(mark, "w").close()
        while not os.path.exists(until):
            time.sleep(0.01)
        return 1
"""


def appears(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(20)
    yield pool
    pool.shutdown(wait=False)


def test_a_slow_call_holds_up_no_other_and_outlives_their_failures(start, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    pool = start(PLAIN + FILES, num_workers=2)
    slow = threads.submit(values, pool, f"held('{tmp_path}/running', '{tmp_path}/go')")
    appears(tmp_path / "running")
    assert values(pool, 2, 3) == [2, 3]
    for fault in ("1 / 0", "os._exit(1)"):
        with pytest.raises(RewardError, match="row 2"):
            values(pool, 1, fault, *[7] * 20)
    assert values(pool, 4, 5) == [4, 5] and not slow.done()
    (tmp_path / "go").touch()
    assert slow.result() == [1]


def test_async_calls_of_different_threads_overlap_in_one_process(start, threads):
    pool = start(ASYNC)
    assert sorted(threads.map(lambda _: values(pool, "barrier.wait()")[0], range(20))) == list(range(20))


def test_a_blocked_loop_is_not_blamed_on_another_threads_large_call(start, threads, tmp_path):
    pool = start(ASYNC + FILES, on_failure="skip", timeout=1)
    stuck = threads.submit(values, pool, f"held('{tmp_path}/running', '{tmp_path}/never')")
    appears(tmp_path / "running")
    assert values(pool, *["2" + " " * 2**20] * 4) == [2] * 4  # More than the pipe holds.
    assert stuck.result() == [None]


@pytest.mark.parametrize("source", [PLAIN, ASYNC], ids=["plain", "async"])
def test_each_call_gets_its_own_scores_or_its_own_error(start, threads, source):
    pool = start(source, num_workers=2)
    batches = [[*range(n, 2 * n), *(["None"] if n % 16 == 0 else [])] for n in range(1, 50)]
    for batch, call in [(batch, threads.submit(values, pool, *batch)) for batch in batches]:
        if batch[-1] == "None":
            assert f"row {len(batch)}." in str(call.exception())
        else:
            assert call.result() == batch


def test_closing_frees_the_callers(start, threads, tmp_path):
    pool = start(PLAIN + FILES)
    waiting = threads.submit(values, pool, f"held('{tmp_path}/running', '{tmp_path}/never')")
    appears(tmp_path / "running")
    pool.close()
    with pytest.raises(RewardError, match="closed"):
        waiting.result()


def test_a_users_manager_takes_turns_unless_it_says_otherwise(threads):
    together = threading.Barrier(4)

    class Counting(RewardManager):
        calls = 0

        def __call__(self, batch):
            seen = self.calls
            time.sleep(0.01)
            self.calls = seen + 1
            return Rewards([seen])

    class Safe(RewardManager, thread_safe=True):
        def __call__(self, batch):
            return Rewards([together.wait(30)])

    for manager in (Counting(None, set()), Safe(None, set())):
        assert sorted(rewards.scores[0] for rewards in threads.map(manager, range(4))) == [0, 1, 2, 3]
