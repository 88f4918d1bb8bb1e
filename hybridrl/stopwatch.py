"""Timing someone else's work against a limit."""

import time

_LONGEST_GAP = 0.3


class Stopwatch:
    """For a loop that reads it at least every `POLL_SECONDS`.

    A longer gap means that this process stood still, as for garbage collection or after Ctrl-Z. The work may have
    stood still with it, so the gap hardly counts.
    """

    POLL_SECONDS = 0.25

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_GAP)
        self._read_at = now
        return self._seconds
