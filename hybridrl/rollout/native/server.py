"""The native engine behind the `Rollout` interface."""

import asyncio
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from hybridrl.config.model import ModelConfig
from hybridrl.config.rollout import RolloutConfig
from hybridrl.data.processor import Processor
from hybridrl.engine.device import release_cached_memory, resolve_dtype
from hybridrl.engine.hf_model import distinct_weights, empty_model
from hybridrl.engine.routing import Routers
from hybridrl.engine.vision import Vision
from hybridrl.errors import HybridRLError
from hybridrl.rollout.base import GenerationRequest, GenerationResult, Rollout, check_requests, weight_checksum
from hybridrl.rollout.native.runner import Runner, choose_runner
from hybridrl.rollout.native.sampler import sample
from hybridrl.rollout.native.scheduler import Job, Scheduler, grouped
from hybridrl.rollout.output import ends_with_stop_string
from hybridrl.rollout.seeds import uniform

_CPU_CACHE_MB = 2048


class NativeRollout(Rollout):
    """It has no weights until `load_weights`. Steps run on `executor`, between whatever else is submitted to it."""

    def __init__(
        self,
        model: ModelConfig,
        config: RolloutConfig,
        tokenizer: Any,
        device: torch.device,
        executor: Executor | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.config, self.tokenizer, self.device = config, tokenizer, device
        self.dtype = resolve_dtype(model.compute_dtype, device)
        self.version = None
        self.model = empty_model(model, self.dtype, device)
        self.vocab_size = min(len(tokenizer), self.model.get_input_embeddings().weight.shape[0])
        self.runner: Runner | None = None
        self._routers = Routers(self.model)
        self._vision = Vision(self.model, processor) if processor else None
        self._weights = dict(distinct_weights(self.model))
        self.weight_dtypes = {name: weight.dtype for name, weight in self._weights.items()}
        self._weight_bytes = sum(weight.nbytes for weight in self._weights.values())
        self._scheduler = Scheduler(config.max_num_seqs, config.max_num_batched_tokens)
        self._executor = executor or ThreadPoolExecutor(1, "rollout")
        self._lock = threading.Lock()  # Held for a step, or for a change of state between two steps.
        self._turn = threading.Lock()  # Taken first, so that a waiting caller gets in before the next step.
        self._inbox: deque[list[Job]] = deque()
        self._paused = False
        self._stepping = threading.Lock()  # Held while a step is queued or under way.
        self._asleep: list[tuple[torch.UntypedStorage, int, Any]] | None = None

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationResult]:
        check_requests(requests, self._vision is not None)
        if any(request.with_routing for request in requests):
            self._routers.require()
        jobs = [Job(request) for request in requests]
        for job in jobs:
            job.done.set_running_or_notify_cancel()
        self._inbox.append(jobs)
        self._schedule()
        return list(await asyncio.gather(*(asyncio.wrap_future(job.done) for job in jobs)))

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._turn:
            self._lock.acquire()
        try:
            while self._inbox:
                self._scheduler.waiting += grouped(self._inbox.popleft())
            yield
        finally:
            self._lock.release()
            self._schedule()

    def _schedule(self) -> None:
        has_work = self._inbox or self._scheduler.waiting or self._scheduler.running
        if has_work and self._ready() and self._stepping.acquire(blocking=False):
            self._executor.submit(self._run_step)

    def _ready(self) -> bool:
        return not self._paused and self._asleep is None

    def _run_step(self) -> None:
        with self._between_steps():
            try:
                if self._ready() and (self._scheduler.waiting or self._scheduler.running):
                    self._step()
            except Exception as error:
                for job in self._scheduler.jobs():
                    if not job.done.done():
                        job.done.set_exception(error)
                self._drop_cache()
            finally:
                self._stepping.release()

    @torch.inference_mode()
    def _step(self) -> None:
        scheduler, runner = self._scheduler, self.runner
        if runner is None or self.version is None:
            raise HybridRLError("The rollout has no whole set of weights: an update never reached it.")
        groups = scheduler.admit(self._cache_bytes() // runner.bytes_per_token)
        contexts, sizes = [group.context for group in groups], [len(group.jobs) for group in groups]
        jobs = scheduler.running[-sum(sizes) :] if groups else scheduler.running
        with self._routers.recording() if any(job.request.with_routing for job in jobs) else nullcontext() as choice:
            if groups:
                logits = runner.prefill(contexts, sizes, scheduler.shape, [group.jobs[0].request for group in groups])
                logits = logits[np.repeat(np.arange(len(groups)), sizes)]
            else:
                logits = runner.decode([job.result.token_ids[-1] for job in jobs])
        if choice:
            experts = choice().experts.short().cpu().numpy()
            if groups:
                shared = [experts[path] for path in runner.paths(contexts)]
                own = [routes for routes, size in zip(shared, sizes, strict=True) for _ in range(size)]
            else:
                own = list(experts[:, None])
            for job, routes in zip(jobs, own, strict=True):
                if job.request.with_routing:  # A job that is read again keeps the experts that drew its tokens.
                    job.routes.append(routes[-1:].copy() if job.routes else routes)
        draws = uniform([job.request.seed for job in jobs], [len(job.result.token_ids) for job in jobs])
        tokens, log_probs = sample(logits[:, : self.vocab_size], [job.request.params for job in jobs], draws)
        for job, token, log_prob in zip(jobs, tokens, log_probs, strict=True):
            result, params = job.result, job.request.params
            result.token_ids.append(token)
            result.log_probs.append(log_prob)
            result.versions.append(self.version)
            if token in params.stop_token_ids or (
                params.stop and ends_with_stop_string(self.tokenizer, result.token_ids, params.stop)
            ):
                result.finish_reason = "stop"
            elif len(result.token_ids) == params.max_new_tokens:
                result.finish_reason = "length"
        self._retire()

    @torch.inference_mode()
    def _retire(self) -> None:
        """Hand finished jobs back, and free their part of the cache at once."""
        running = self._scheduler.running
        alive = np.array([job.result.finish_reason is None for job in running], bool)
        if alive.all() or self.runner is None:
            return
        if not alive.any():
            self.runner.clear()
        self._scheduler.running = [running[i] for i in self.runner.keep(alive)] if alive.any() else []
        for i in np.flatnonzero(~alive):
            running[i].finish()

    def _cache_bytes(self) -> int:
        if self.config.kv_cache_mb is not None or self.device.type == "cpu":
            return int((self.config.kv_cache_mb or _CPU_CACHE_MB) * 2**20)
        total = torch.get_device_module(self.device).get_device_properties(self.device).total_memory
        return int(self.config.gpu_memory_utilization * total) - self._weight_bytes

    def _drop_cache(self) -> None:
        self._scheduler.restart()
        if self.runner is not None:
            self.runner.clear(weights=True)

    def abort(self, request_ids: Collection[str] | None = None) -> None:
        with self._between_steps():
            for job in self._scheduler.jobs():
                if request_ids is None or job.request.request_id in request_ids:
                    job.result.finish_reason = "abort"
            self._retire()
            queued = [job for group in self._scheduler.waiting for job in group.jobs]
            self._scheduler.waiting = deque(grouped(job for job in queued if job.result.finish_reason is None))
            for job in queued:
                if job.result.finish_reason:
                    job.finish()

    def pause(self) -> None:
        with self._between_steps():
            self._paused = True

    def resume(self) -> None:
        with self._between_steps():
            self._paused = False

    def sleep(self, keep_weights: bool = True) -> None:
        with self._between_steps():
            if self._asleep is not None:
                return
            self._drop_cache()
            storages = {w.untyped_storage().data_ptr(): w.untyped_storage() for w in self._weights.values()}
            in_place = keep_weights and self.device.type == "cpu"
            self._asleep = [
                (s, s.nbytes(), s.cpu() if keep_weights else None) for s in storages.values() if not in_place
            ]
            for storage, _, _ in self._asleep:
                storage.resize_(0)
            self.version = self.version if keep_weights else None
            release_cached_memory(self.device)

    def wake(self) -> None:
        with self._between_steps():
            self._wake()

    def _wake(self) -> None:
        for storage, size, saved in self._asleep or ():
            storage.resize_(size)
            if saved is not None:
                storage.copy_(saved)
        self._asleep = None

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]], version: int) -> None:
        with self._between_steps():
            self._wake()
            self._drop_cache()
            missing = set(self._weights) if self.version is None else set()
            self.version = None
            for name, tensor in weights:
                if name not in self._weights or self._weights[name].shape != tensor.shape:
                    raise HybridRLError(f"The rollout's model has no weight {name} of shape {tuple(tensor.shape)}.")
                self._weights[name].copy_(tensor)
                missing.discard(name)
                del tensor  # Or it would still be held while the next one arrives.
            if missing:
                raise HybridRLError(f"The weight update lacks {len(missing)} tensors, such as {min(missing)}.")
            if self.runner is None:
                self.runner = choose_runner(self.model, self.vocab_size, self.config.use_tuned_decoder, self._vision)
            self.version = version

    def checksums(self) -> dict[str, int]:
        with self._between_steps():
            if self._asleep:
                raise HybridRLError("The rollout is asleep and holds no weights: an update never reached it.")
            sums = torch.stack([weight_checksum(weight) for weight in self._weights.values()])
            return dict(zip(self._weights, sums.tolist(), strict=True))
