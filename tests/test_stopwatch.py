"""A process that stood still blames nobody for the time."""

import pytest

from hybridrl import stopwatch


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


def test_time_counts_while_it_is_watched_and_a_pause_hardly(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", clock := Clock())
    watch = stopwatch.Stopwatch()
    for tick in range(1, 41):
        clock.now += watch.POLL_SECONDS
        assert watch.read() == pytest.approx(tick * watch.POLL_SECONDS)
    clock.now += 3600
    assert 10 < watch.read() < 10.5
