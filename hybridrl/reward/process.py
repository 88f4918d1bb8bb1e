"""The life of one scoring process, as the driver sees it.

`multiprocessing` will not do: it either forks a driver full of threads or imports the user's script again.
"""

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any

# The kinds of message that a scoring process sends, each as (kind, request number, payload).
READY, FAILED, SCORED, AWAITING, TIMED_OUT = range(5)

_BOOTSTRAP = (
    "import sys; descriptor, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from hybridrl.reward.child import main; main(int(descriptor))"
)
# The guard waits for the driver's end of a pipe to close, which even SIGKILL does, and then ends its process group.
# A thread in the scoring process could not: a scorer stuck in a regular expression never releases the GIL.
_GUARD = "trap '' HUP; read _; kill -s KILL 0"

_lifelines: weakref.WeakSet[Connection] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


# A fork of the driver would otherwise hold the pipes open after the driver's death.
os.register_at_fork(after_in_child=_drop_lifelines)


class ScoringProcess:
    """A Python process in a group of its own: Ctrl-C does not reach it, and whatever it starts ends with it."""

    def __init__(self) -> None:
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        self.connection, theirs = multiprocessing.Pipe()
        # With this package's own folder, since the driver may have found it through a hook or a relative path.
        paths = [*map(os.path.abspath, sys.path), os.path.abspath(os.path.join(__file__, "../../.."))]
        with watched, theirs:
            self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=watched.fileno(), process_group=0)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), *paths],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="reward sender", daemon=True)
        self._sender.start()

    def send(self, message: Any) -> None:
        """It never waits, since the process may be stuck, or itself waiting for the driver to read."""
        self._outbox.put(pickle.dumps(message))

    def _send_all(self) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is noticed, and reported, when its answer is awaited.
            for message in iter(self._outbox.get, None):
                self.connection.send_bytes(message)

    def hang_up(self) -> None:
        if self.connection.closed:
            return
        with socket.socket(fileno=os.dup(self.connection.fileno())) as line, contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)  # Unlike closing, this frees a sender that is waiting.
        self._outbox.put(None)
        self._sender.join()
        self.connection.close()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ending(self) -> str:
        """How it ended, once `stop` has returned."""
        code = self._process.returncode
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"

    def stop(self, grace: float = 0.0) -> None:
        """End the whole group. In `grace` seconds an idle process exits by itself, and runs its exit handlers."""
        self.hang_up()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            if self._guard.returncode is None:  # Until the guard is reaped, the group's number cannot be reused.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._guard.pid, signal.SIGKILL)
            self._process.kill()  # In case a scorer moved it to another group.
            self._lifeline.close()
            self._process.wait()
            self._guard.wait()
