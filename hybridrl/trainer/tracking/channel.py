"""The way to one tracker: a queue, a thread that empties it, and a process that runs the tracker's client.

In a process of its own a client cannot block the driver, take over its signals and streams, hold up its exit, or read
its command line, which may hold secrets.
"""

import contextlib
import json
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hybridrl import redaction
from hybridrl.trainer.console import say
from hybridrl.trainer.records import shortened
from hybridrl.trainer.tracking.clients import RunInfo

logger = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 600.0
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class _Failure(Exception):
    pass


class Channel:
    """Calls arrive in order. One that fails is tried again, and later ones wait behind it."""

    def __init__(self, name: str, run: RunInfo, options: dict[str, Any], timeout: float, has: int) -> None:
        self.name, self._opening, self._timeout = name, ("open", asdict(run), options), timeout
        self.has = has  # The tracker has every step up to this one.
        self._calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._opened = self.failing = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def send(self, method: str, *arguments: Any) -> None:
        self._calls.put((method, *arguments))

    def finish(self, outcome: str) -> None:
        """From now on, the first failure is the last."""
        self.send("finish", outcome)
        self._closing.set()

    def wait(self) -> None:
        try:
            self._thread.join()
        finally:
            self._kill()

    def _serve(self) -> None:
        while True:
            method, *arguments = call = self._calls.get()
            if not self._deliver(call):
                self.has = min(self.has, arguments[0] - 1) if method == "log" else self.has
                return
            if method == "finish":
                with contextlib.suppress(subprocess.TimeoutExpired, AttributeError):
                    self._process.wait(min(10, self._timeout))  # type: ignore[union-attr]
                return
            if method == "log":
                self.has = arguments[0]

    def _deliver(self, call: tuple[Any, ...]) -> bool:
        pause = FIRST_PAUSE
        while True:
            try:
                self._open()
                self._call(call)
            except (_Failure, OSError) as error:
                cause = shortened(redaction.hide(" ".join(str(error).split())), 600)
                if call[0] == "table" and self._opened:  # Its text may be the cause, and must not hold up the metrics.
                    logger.warning("%s did not take the samples of step %d: %s", self.name, call[1], cause)
                    return True
                if self._closing.is_set():
                    logger.warning("Giving up on %s: %s\nResuming the run sends it the rest.", self.name, cause)
                    return False
                if not self.failing:
                    logger.warning("%s failed, and will be tried again. Training goes on. %s", self.name, cause)
                self.failing = True
                self._closing.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self.failing = False
                return True

    def _open(self) -> None:
        if self._opened:
            return
        self._connection, theirs = multiprocessing.Pipe()
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        arguments = [self.name, str(theirs.fileno()), str(self._timeout)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hybridrl.trainer.tracking.child", *arguments],
                env=_NO_TELEMETRY | dict(os.environ, PYTHONPATH=os.pathsep.join(paths)),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver, and there is no terminal to ask for a login on.
            )
        try:
            location = self._call(self._opening)
        except _Failure:
            self._kill()
            raise
        self._opened = True
        say(f"tracker  {self.name}: {redaction.hide(location)}")

    def _call(self, call: tuple[Any, ...]) -> str:
        try:
            self._connection.send_bytes(json.dumps(call, default=float).encode())
            if self._connection.poll(self._timeout):
                answer = json.loads(self._connection.recv_bytes())
                if "error" in answer:
                    raise _Failure(answer["error"])
                return answer["location"]
            cause = f"It gave no answer in {self._timeout:g} s (trainer.logger_timeout)."
        except (EOFError, OSError):
            cause = "Its process ended."
        self._kill()
        raise _Failure(cause)

    def _kill(self) -> None:
        process, self._process, self._opened = self._process, None, False
        if process:
            if process.returncode is None:  # Until it is reaped, its group's number cannot be reused.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
