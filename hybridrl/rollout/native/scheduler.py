"""Which sequences run next. It depends on the queue alone, never on the time, so that a run repeats exactly."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybridrl.errors import HybridRLError
from hybridrl.rollout.base import GenerationRequest, GenerationResult
from hybridrl.rollout.native.cache import Room


@dataclass(eq=False)
class Job:
    request: GenerationRequest
    result: GenerationResult = field(default_factory=GenerationResult)
    done: Future[GenerationResult] = field(default_factory=Future)
    routes: list[np.ndarray] = field(default_factory=list)  # The prompt's experts, then one token's after another.

    def finish(self) -> None:
        if self.routes:
            self.result.routed_experts = np.concatenate(self.routes)
        self.done.set_result(self.result)


@dataclass(eq=False)
class Group:
    """Jobs that continue the same tokens, after the same images."""

    context: np.ndarray
    jobs: list[Job]
    budget: int  # The most tokens that any of them may still draw.

    @property
    def tokens(self) -> int:
        return len(self.context) + len(self.jobs) * self.budget


def grouped(jobs: Iterable[Job]) -> list[Group]:
    groups: dict[tuple[Any, ...], Group] = {}
    for job in jobs:
        context = np.array([*job.request.prompt_ids, *job.result.token_ids], np.int64)
        key = context.tobytes(), len(job.request.prompt_ids), *job.request.images  # An encoder reads only the prompt.
        group = groups.setdefault(key, Group(context, [], 0))
        group.jobs.append(job)
        group.budget = max(group.budget, job.request.params.max_new_tokens - len(job.result.token_ids))
    return list(groups.values())


class Scheduler:
    """First come, first served. A job is admitted with room for its longest response, so none is ever evicted."""

    def __init__(self, max_seqs: int, max_prefill_tokens: int) -> None:
        self.max_seqs, self.max_prefill_tokens = max_seqs, max_prefill_tokens
        self.waiting: deque[Group] = deque()
        self.running: dict[Job, Group] = {}
        self._reserved = 0  # Tokens.

    def admit(self, cache_tokens: int) -> tuple[list[Group], Room]:
        """Move the groups that now fit, and make one prefill, into `running`."""
        if self.waiting and not self.running:
            self._fit_alone(cache_tokens)
        fitting: list[Group] = []
        wanted, sequences = self._reserved, len(self.running)
        for group in self.waiting:
            if wanted + group.tokens > cache_tokens or sequences + len(group.jobs) > self.max_seqs:
                break
            fitting.append(group)
            wanted, sequences = wanted + group.tokens, sequences + len(group.jobs)
        prefills = np.cumsum([len(group.context) for group in fitting])
        admitted = fitting[: max(1, int((prefills <= self.max_prefill_tokens).sum()))]
        for group in admitted:
            self.running |= dict.fromkeys(self.waiting.popleft().jobs, group)
            self._reserved += group.tokens
        return admitted, Room([group.budget for group in admitted], wanted, cache_tokens)

    def release(self, job: Job) -> None:
        group = self.running.pop(job)
        group.jobs.remove(job)
        self._reserved -= group.budget + (0 if group.jobs else len(group.context))

    def withdraw(self, chosen: Callable[[Job], bool]) -> list[Job]:
        """Take these jobs out of the queue."""
        jobs = [job for group in self.waiting for job in group.jobs if chosen(job)]
        for group in self.waiting:
            group.jobs = [job for job in group.jobs if not chosen(job)]
        self.waiting = deque(group for group in self.waiting if group.jobs)
        return jobs

    def _fit_alone(self, cache_tokens: int) -> None:
        """Split the first waiting group if it is too large even for an empty cache."""
        group = self.waiting[0]
        room = min(self.max_seqs, (cache_tokens - len(group.context)) // group.budget)
        if room < 1:
            raise HybridRLError(
                f"The KV cache holds {cache_tokens} tokens, but one sequence needs {len(group.context) + group.budget}."
                " Raise actor_rollout_ref.rollout.kv_cache_mb, or lower data.max_response_length."
            )
        if room < len(group.jobs):
            self.waiting.insert(1, Group(group.context, group.jobs[room:], group.budget))
            group.jobs = group.jobs[:room]

    def jobs(self) -> list[Job]:
        return [*self.running, *(job for group in self.waiting for job in group.jobs)]

    def restart(self) -> None:
        """Send every unfinished job back to the queue, to continue from its tokens once the cache is gone."""
        self.waiting = deque(grouped(job for job in self.jobs() if not job.done.done()))
        self.running, self._reserved = {}, 0
