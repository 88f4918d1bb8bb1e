"""The program that a scoring process runs.

It gets a `ScorerSpec` and the timeout, answers READY or FAILED, and then gets lists of numbered requests. It reports on
each request at once, so that the driver knows which one was running when the process hangs or dies.
"""

import asyncio
import contextlib
import inspect
import pickle
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

from hybridrl.reward.pool.loading import Scorer, describe
from hybridrl.reward.pool.process import AWAITING, FAILED, READY, SCORED, TIMED_OUT
from hybridrl.reward.scores import RewardError, Score, to_score
from hybridrl.runtime.stopwatch import time_limit

MAX_CONCURRENT_CALLS = 128


def main(driver: Connection) -> None:
    with driver, contextlib.suppress(EOFError, ConnectionError):
        spec, timeout = driver.recv()
        try:
            scorer = Scorer(spec)
        except Exception as error:
            driver.send((FAILED, None, str(error) if isinstance(error, RewardError) else describe(error)))
            return
        driver.send(
            (READY, None, (scorer.any_async, scorer.all_async, scorer.sources_with_truth, scorer.takes_batches))
        )
        # One loop for the life of the process, since a scorer's HTTP client is tied to the loop that first used it.
        with asyncio.Runner() as runner:
            # A call's time starts with its slot, so none gets one only to queue for the sandbox.
            slots = asyncio.Semaphore(spec.sandbox.max_concurrent if spec.sandbox.url else MAX_CONCURRENT_CALLS)
            tasks: set[asyncio.Task[None]] = set()
            while True:
                for number, call in _call_all(scorer, driver.recv(), driver).items():
                    tasks.add(task := runner.get_loop().create_task(_finish(number, call, slots, timeout, driver)))
                    task.add_done_callback(tasks.discard)
                if tasks:
                    runner.run(_until_readable(driver))


def _report(driver: Connection, number: int, score: Score) -> None:
    driver.send_bytes(pickle.dumps((SCORED, number, (score.value, score.parts, score.error))))


def _call_all(scorer: Scorer, requests: list[tuple[int, bytes]], driver: Connection) -> dict[int, Awaitable[Any]]:
    """Runs outside the event loop, so that a plain function may start one of its own."""
    waiting = {}
    for number, request in requests:
        try:
            result = scorer(pickle.loads(request))
            score = None if inspect.isawaitable(result) else to_score(result)
        except BaseException as error:  # Also sys.exit(), and the timeouts that libraries raise from a signal handler.
            score = Score(None, error=describe(error))
        if score is None:
            waiting[number] = result
            driver.send((AWAITING, number, None))
        else:
            _report(driver, number, score)
    return waiting


async def _until_readable(driver: Connection) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(driver.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(driver.fileno())


async def _finish(
    number: int, call: Awaitable[Any], slots: asyncio.Semaphore, timeout: float, driver: Connection
) -> None:
    async with slots:
        try:
            async with time_limit(timeout) as limit:
                score = to_score(await call)
        except BaseException as error:
            score = Score(None, error=describe(error))
    with contextlib.suppress(ConnectionError):  # The driver has left, and this process is about to.
        if limit.expired():
            driver.send((TIMED_OUT, number, None))
        else:
            _report(driver, number, score)
