"""Restarting after a worker failure, and stopping cleanly on a signal."""

import contextlib
import itertools
import logging
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from hybridrl.checkpoint.manager import Checkpoints
from hybridrl.planner.out_of_memory import with_memory_advice
from hybridrl.runtime import redaction
from hybridrl.runtime.console import discard_output
from hybridrl.single_controller import WorkerLost
from hybridrl.single_controller.failures import is_out_of_memory, is_worker_failure
from hybridrl.workers.placement import Placement

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 1.0  # A launcher may pass on a Ctrl-C that the terminal has also sent.


def attempts(
    placement: Placement, checkpoints: Checkpoints | None = None
) -> Iterator[contextlib.AbstractContextManager[None]]:
    """`for attempt in attempts(...): with attempt: ...` runs the block again whenever its workers are lost."""
    limit, finished = placement.config.trainer.max_restarts, False

    @contextlib.contextmanager
    def attempt(number: int) -> Iterator[None]:
        nonlocal finished
        try:
            yield
            finished = True
        except Exception as error:
            if is_out_of_memory(error):
                raise with_memory_advice(error) from error
            if not isinstance(error, WorkerLost):
                raise
            placement.release()
            if number > limit:
                message = f"{error}\nWorkers were lost more often than trainer.max_restarts={limit} allows."
                raise WorkerLost(message, error.rank, error.cause) from None
            cause = redaction.hide(str(error).partition("\n")[0])
            logger.warning("%s\nRestarting the workers (%d of %d).", cause, number, limit)
        finally:
            if checkpoints:
                checkpoints.drain()

    for number in itertools.count(1):
        yield attempt(number)
        if finished:
            return
        if checkpoints:
            checkpoints.rewind()


class StopRequest:
    """Within a `with` block it only notes SIGTERM, SIGHUP and Ctrl-C, and becomes true. They act as the block ends."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self.wanted = False  # By the program itself, which then ends as usual.
        self._since = 0.0
        self._before: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self.wanted or self._signal is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: object) -> None:
        if self._signal is None:
            self._signal, self._since = number, time.monotonic()
            if number == signal.SIGHUP:
                _leave_closed_outputs()
            # `print` must not be entered twice, and this may have interrupted it.
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving and stopping after this step. Ctrl-C now stops at once, without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._signal is None or (error and not is_worker_failure(error)):
            return
        if error:  # The signal has probably reached the workers too, and there is no time for new ones.
            logger.warning("The workers were lost before they could save: %s", str(error).partition("\n")[0])
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)


def _leave_closed_outputs() -> None:
    """Writing to a terminal that has gone, or to a `tee` that went with it, would raise before the save."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISCHR(mode) or (stat.S_ISFIFO(mode) and _has_no_reader(descriptor)):
                discard_output(descriptor)


def _has_no_reader(pipe: int) -> bool:
    (watch := select.poll()).register(pipe, select.POLLERR)
    return bool(watch.poll(200))  # The reader has had the same signal, and needs a moment to end.
