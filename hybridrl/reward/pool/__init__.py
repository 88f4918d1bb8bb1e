"""Scoring in a pool of processes, with a time limit on each response.

Callers only queue their requests and wait. While any does, one thread deals with the processes for all of them.
"""

import contextlib
import itertools
import math
import os
import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cloudpickle

from hybridrl.reward.pool.loading import ARGUMENTS, ScorerSpec
from hybridrl.reward.pool.process import AWAITING, FAILED, READY, SCORED, ScoringProcess
from hybridrl.reward.scores import RewardError, Score, ScoreRequest, SkippedFailures
from hybridrl.runtime.stopwatch import Stopwatch

if TYPE_CHECKING:
    from hybridrl.reward.config import RewardConfig

_START_SECONDS = 300.0
_GRACE_SECONDS = 1.0
_LARGEST_CHUNK = 256
_TESTS_ALLOWED_FOR = 100


@dataclass(eq=False)
class _Call:
    items: list[ScoreRequest]
    """With none, it waits until every process is ready."""
    scores: dict[int, Score] = field(default_factory=dict)
    retried: set[int] = field(default_factory=set)
    """The rows whose process has died once."""
    error: BaseException | None = None
    over: threading.Event = field(default_factory=threading.Event)

    def end(self, error: BaseException | None = None) -> None:
        if not self.over.is_set():
            self.error = error
            self.over.set()


class _Ticket(NamedTuple):
    number: int  # Unique over all calls, so that a late answer is never taken for another's.
    call: _Call
    row: int


class _Worker(ScoringProcess):
    """A process, and the requests that it owes an answer."""

    def __init__(self, spec: ScorerSpec, timeout: float) -> None:
        super().__init__()
        self.ready = self.any_async = self.all_async = self.spoiled = self.has_suspect = False
        self.queued: deque[_Ticket] = deque()  # The first of these is running.
        self.awaiting: dict[int, _Ticket] = {}
        self.silence = Stopwatch()
        self.send((spec, timeout))

    @property
    def load(self) -> int:
        return len(self.queued) + len(self.awaiting)

    @property
    def owed(self) -> list[_Ticket]:
        return [*self.awaiting.values(), *self.queued]

    @property
    def takes_more(self) -> bool:
        """A plain function would hold up the calls that are being awaited, and use up their time."""
        return self.ready and (not self.load or (self.all_async and not self.spoiled and not self.has_suspect))


class RewardPool:
    """Scores responses with the run's reward function. Calls from several threads share the processes, and overlap."""

    def __init__(self, config: "RewardConfig", sources: set[str]) -> None:
        sandbox = config.sandbox_fusion
        # A program that never ends is a wrong answer, and no failure of scoring.
        self._sandbox_seconds = (sandbox.max_tests or _TESTS_ALLOWED_FOR) * sandbox.timeout if sandbox.url else 0.0
        self._timeout = config.timeout + self._sandbox_seconds
        self._skip_failures = config.on_failure == "skip"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(config.num_workers, cores, sandbox.max_concurrent if sandbox.url else cores)
        self._spec = ScorerSpec.capture(config, sources, self._size)
        self._lock = threading.Lock()  # Over the next four. All the rest belongs to the serving thread.
        self._closed = False
        self._arrived: list[_Call] = []
        self._server: threading.Thread | None = None
        self._bell: socket.socket | None = None
        self._calls: list[_Call] = []
        self._numbers = itertools.count()
        self._pending: deque[_Ticket] = deque()
        self._suspects: deque[_Ticket] = deque()  # One of these took its process down; each now runs alone.
        self._workers: list[_Worker] = []
        self._deaths_while_loading = 0  # Since a process last became ready.
        self._skipped = SkippedFailures()
        self.sources_with_truth: set[str] = set()  # Known once a process is ready.
        self.takes_batches = False  # Likewise. Such a function cannot be called here.
        self._fill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls that are waiting in other threads raise."""
        with self._lock:
            self._closed, server = True, self._server
            self._ring()
        if server:
            server.join()
        with self._lock:
            for worker in self._workers:
                worker.hang_up()  # They all exit at once, rather than in turn.
            for worker in list(self._workers):
                self._retire(worker, _GRACE_SECONDS if worker.ready else 0.0)

    def wait_ready(self) -> None:
        """Wait until every process has loaded the reward function, or raise why it cannot."""
        self._await(_Call([]))

    def score(self, items: list[ScoreRequest]) -> list[Score]:
        call = _Call(items)
        if items:
            self._await(call)
        return [call.scores[row] for row in range(len(items))]

    def _await(self, call: _Call) -> None:
        try:
            with self._lock:
                if self._closed:
                    raise RewardError("The reward pool is closed.")
                self._arrived.append(call)
                if not self._server:
                    self._bell, ear = socket.socketpair()
                    self._server = threading.Thread(target=self._serve, args=(ear,), name="reward", daemon=True)
                    self._server.start()
                self._ring()
            call.over.wait()
        finally:
            call.end()  # After Ctrl-C, nobody wants the rest.
        if call.error:
            raise call.error

    def _ring(self) -> None:
        if self._bell:
            with contextlib.suppress(BlockingIOError):
                self._bell.send(b"!", socket.MSG_DONTWAIT)

    def _serve(self, ear: socket.socket) -> None:
        with ear:
            while self._admit():
                try:
                    self._fill()
                    self._dispatch()
                    if not any(call.over.is_set() for call in self._calls):
                        self._listen(ear)
                except Exception as error:  # It is no single request's, so every caller gets it.
                    for call in self._calls:
                        call.end(error)

    def _admit(self) -> bool:
        """Forget the calls that are over, and take in the new ones. False if there are none."""
        if any(call.over.is_set() for call in self._calls):
            self._calls = [call for call in self._calls if not call.over.is_set()]
            self._suspects = deque(ticket for ticket in self._suspects if not ticket.call.over.is_set())
            for worker in list(self._workers):
                if worker.load and all(ticket.call.over.is_set() for ticket in worker.owed):
                    self._retire(worker)
        with self._lock:
            arrived, self._arrived = self._arrived, []
            self._calls += arrived
            if self._bell and not self._calls:
                self._pending.clear()
                self._bell.close()
                self._server = self._bell = None
                return False
        for call in arrived:
            self._pending.extend(_Ticket(next(self._numbers), call, row) for row in range(len(call.items)))
        return True

    def _retire(self, worker: _Worker, grace: float = 0.0) -> None:
        self._workers.remove(worker)
        worker.close(grace)

    def _fill(self) -> None:
        if self._closed:
            raise RewardError("The reward pool is closed.")
        for worker in list(self._workers):
            if worker.ready and not worker.load and (worker.spoiled or worker.has_ended()):
                self._retire(worker)
        while len(self._workers) < self._size:
            self._workers.append(_Worker(self._spec, self._timeout))
        if all(worker.ready for worker in self._workers):
            for call in self._calls:
                if not call.items:
                    call.end()

    def _dispatch(self) -> None:
        # Async calls overlap, so they go out all at once. Otherwise chunks shrink, and workers end together.
        share = math.ceil((len(self._pending) + sum(worker.load for worker in self._workers)) / self._size)
        for worker in sorted(self._workers, key=lambda worker: worker.load):
            if not worker.takes_more or (self._suspects and worker.load):  # A suspect waits for an idle one.
                continue
            worker.has_suspect = bool(self._suspects)
            shrinking = min(_LARGEST_CHUNK, math.ceil(len(self._pending) / (2 * self._size)))
            size = 1 if self._suspects else share - worker.load if worker.any_async else shrinking
            if not worker.load:
                worker.silence = Stopwatch()
            if chunk := self._take(self._suspects or self._pending, size):
                worker.queued.extend(ticket for ticket, _ in chunk)
                worker.send([(ticket.number, packed) for ticket, packed in chunk])

    def _take(self, tickets: deque[_Ticket], size: int) -> list[tuple[_Ticket, bytes]]:
        chunk: list[tuple[_Ticket, bytes]] = []
        while tickets and len(chunk) < size:
            if (ticket := tickets.popleft()).call.over.is_set():
                continue
            item = ticket.call.items[ticket.row]
            try:  # One pickle each: the samples of a prompt share their extra_info, and a scorer may change it.
                chunk.append((ticket, cloudpickle.dumps(tuple(getattr(item, name) for name in ARGUMENTS))))
            except Exception as error:
                ticket.call.end(RewardError(f"{item.origin} cannot be sent to a scoring process: {error}"))
        return chunk

    def _time_left(self, worker: _Worker) -> float:
        if not worker.ready:
            return max(_START_SECONDS, self._timeout) - worker.silence.read()
        # An async call is cancelled by its own process, unless it blocks the event loop.
        return self._timeout + (_GRACE_SECONDS if worker.awaiting else 0.0) - worker.silence.read()

    def _listen(self, ear: socket.socket) -> None:
        """Wait for a new call, or for news from the workers that owe some."""
        active = [worker for worker in self._workers if worker.load or not worker.ready]
        # Wake now and then: a dead process's pipe stays open if it had forked, and a caller may have left.
        patience = min([Stopwatch.POLL_SECONDS, *map(self._time_left, active)])
        readable = wait([ear, *(worker.connection for worker in active)], max(patience, 0.0))
        if ear in readable:
            ear.recv(4096)
        for worker in active:
            if worker.connection in readable:
                try:
                    message = worker.connection.recv()
                except (EOFError, OSError):
                    self._lose(worker, hung=False)
                else:
                    self._receive(worker, *message)
            elif (worker.has_ended() or self._time_left(worker) < 0) and not worker.connection.poll():
                self._lose(worker, hung=not worker.has_ended())

    def _receive(self, worker: _Worker, kind: int, number: int, payload: Any) -> None:
        worker.silence = Stopwatch()
        if kind == FAILED:
            self._retire(worker)
            raise RewardError(payload)
        if kind == READY:
            worker.any_async, worker.all_async, self.sources_with_truth, self.takes_batches = payload
            worker.ready = True
            self._deaths_while_loading = 0
            return
        ticket = worker.awaiting.pop(number, None) or worker.queued.popleft()
        if kind == AWAITING:
            worker.awaiting[number] = ticket
        elif kind == SCORED:
            self._finish(ticket, Score(*payload))
        else:
            worker.spoiled = True  # A cancelled call can leave a stuck thread or subprocess behind.
            self._finish(ticket, self._timed_out())

    def _finish(self, ticket: _Ticket, score: Score) -> None:
        call = ticket.call
        call.scores[ticket.row] = score
        if score.value is None and self._skip_failures:
            self._skipped.show(call.items[ticket.row].origin, str(score.error))
        if score.value is None and not self._skip_failures:
            advice = "To leave such samples out and continue, set reward.on_failure=skip."
            origin = call.items[ticket.row].origin
            call.end(RewardError(f"The reward function failed on {origin}.\n{score.error}\n{advice}"))
        elif len(call.scores) == len(call.items):
            call.end()

    def _lose(self, worker: _Worker, *, hung: bool) -> None:
        """Give `worker`'s requests to the rest, except one on which it hung or on which a process died before.

        A death may have a cause outside, such as the kernel's lack of memory, so one alone blames nobody.
        """
        self._retire(worker, 0.0 if hung else _GRACE_SECONDS)
        if not worker.ready:
            self._deaths_while_loading += 1
            if not hung and self._deaths_while_loading <= self._size:
                return
            cause = "it took too long" if hung else f"its process died ({worker.ending()})"
            raise RewardError(f"Loading {self._spec.path or 'the reward functions'} failed: {cause}.")
        # Calling an async function runs none of it, so what is only queued for one is innocent.
        running = list(worker.awaiting.values())
        if worker.queued and not (worker.all_async and running):
            running = [worker.queued[0]]
        self._pending.extendleft(reversed([ticket for ticket in worker.owed if ticket not in running]))
        if len(running) > 1:
            self._suspects.extend(running)
        elif hung:
            self._finish(running[0], self._timed_out())
        elif (ticket := running[0]).row in ticket.call.retried:
            self._finish(ticket, Score(None, error=f"Its process died twice ({worker.ending()})."))
        else:
            ticket.call.retried.add(ticket.row)
            self._suspects.append(ticket)

    def _timed_out(self) -> Score:
        limit = f"reward.timeout={self._timeout - self._sandbox_seconds:g} seconds"
        more = f", and {self._sandbox_seconds:g} more for the sandbox" if self._sandbox_seconds else ""
        return Score(None, error=f"It timed out: no answer within {limit}{more}.")
