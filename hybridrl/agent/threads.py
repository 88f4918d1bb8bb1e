"""Threads for users' code. They are daemons, so one that hangs can be abandoned."""

import asyncio
import functools
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing
from typing import Any, TypeVar

from hybridrl.stopwatch import Stopwatch

T = TypeVar("T")


class Caller:
    """Awaits `async` functions, and runs plain ones on one thread of its own, as some objects demand."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        if self._queue is None:
            self._queue = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._queue,), name="agent-call", daemon=True).start()
        done: Future[Any] = Future()
        self._queue.put((functools.partial(function, *args, **kwargs), done))
        result = await asyncio.wrap_future(done)
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._queue is not None:
            self._queue.put(None)


def _work(calls: Any) -> None:
    for function, done in iter(calls.get, None):
        try:
            if done.set_running_or_notify_cancel():
                done.set_result(function())
        except BaseException as error:  # An exit, or the end of an iterator, must not pass for our own.
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            done.set_exception(error if ordinary else RuntimeError(repr(error)))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with closing(Caller()) as caller:
        return await caller(function, *args, **kwargs)


class Lane:
    """An event loop on a thread, which notices when code blocks it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closed = self.abandoned = False
        self._beat()
        threading.Thread(target=self._run, name="agent-lane", daemon=True).start()

    def _run(self) -> None:
        while not self._closed:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # From one task, which has failed with it. The others go on.
                continue
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=10))
        self.loop.close()

    def _beat(self) -> None:
        self._since_beat = Stopwatch()
        self.loop.call_later(0.1, self._beat)

    @property
    def blocked_for(self) -> float:
        return self._since_beat.read()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        def stop() -> None:
            self._closed = True
            self.loop.stop()

        if not self.abandoned:
            self.abandoned = True
            self.loop.call_soon_threadsafe(stop)
