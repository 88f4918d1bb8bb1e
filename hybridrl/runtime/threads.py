"""Work on other threads: a call in the background, and an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Callable[..., T], *args: Any) -> Future[T]:
    """On a thread that does not hold up an exit, as an executor's would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=getattr(work, "__name__", None), daemon=True).start()
    return future


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also where a loop is already running, as in a notebook."""
    return in_background(asyncio.run, work).result()


class LoopThread:
    """An event loop on a daemon thread. Closing it cancels what is under way."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self.closed = self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From one task. The others are not affected.
                self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=10))
        self.loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self, wait: bool = True) -> None:
        """Do not `wait` for a loop that users' code may have blocked."""

        def stop() -> None:
            self._stopped = True
            self.loop.stop()

        if not self.closed:
            self.closed = True
            self.loop.call_soon_threadsafe(stop)
        if wait:
            self._thread.join()
