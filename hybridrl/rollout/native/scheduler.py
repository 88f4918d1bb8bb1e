"""Which sequences run next. It depends on the queue alone, never on the time, so that a run repeats exactly."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybridrl.errors import HybridRLError
from hybridrl.rollout.base import GenerationRequest, GenerationResult
from hybridrl.rollout.native.cache import Shape


@dataclass(eq=False)
class Job:
    request: GenerationRequest
    result: GenerationResult = field(default_factory=GenerationResult)
    done: Future[GenerationResult] = field(default_factory=Future)
    group: "Group | None" = None
    routes: list[np.ndarray] = field(
        default_factory=list
    )  # The experts of the prompt, then of one token after another.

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
        self.running: list[Job] = []
        self.shape = Shape()

    def admit(self, cache_tokens: int) -> list[Group]:
        """Move the groups that now fit into `running`, and grow `shape` to hold them."""
        admitted: list[Group] = []
        prompts = len({job.group for job in self.running}) if self.waiting else 0
        prefill = 0
        while self.waiting:
            group = self.waiting[0]
            if not self.running:
                self.shape = Shape()
                group = self._fit_alone(cache_tokens)
            needed = Shape(prompts + 1, len(group.context), len(self.running) + len(group.jobs), group.budget)
            shape = Shape(*map(max, self.shape, needed))
            prefill += len(group.context)
            if shape.tokens > cache_tokens or needed.responses > self.max_seqs:
                break
            if admitted and prefill > self.max_prefill_tokens:
                break
            admitted.append(self.waiting.popleft())
            for job in group.jobs:
                job.group = group
            self.running += group.jobs
            self.shape, prompts = shape, prompts + 1
        return admitted

    def _fit_alone(self, cache_tokens: int) -> Group:
        """The first waiting group, split if it is too large even for an empty cache."""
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
        return group

    def jobs(self) -> list[Job]:
        return [*self.running, *(job for group in self.waiting for job in group.jobs)]

    def restart(self) -> None:
        """Send every unfinished job back to the queue, to continue from its tokens once the cache is gone."""
        self.waiting, self.running = deque(grouped(job for job in self.jobs() if not job.done.done())), []
