"""How fast a step was: tokens a second, the share of the hardware's peak, and traces."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hybridrl.config import Config
from hybridrl.engine.base import Load
from hybridrl.errors import HybridRLError
from hybridrl.planner.architecture import Architecture, read_architecture
from hybridrl.protocol import DataProto
from hybridrl.runtime.metrics import Metrics
from hybridrl.single_controller import WorkerGroup
from hybridrl.workers.placement import Placement
from hybridrl.workers.profiler import ProfilerWorker
from hybridrl.workers.work import Work


def token_counts(batch: DataProto) -> Metrics:
    responses = int(batch["response_length"].sum())
    return {"perf/response_tokens": responses, "perf/total_num_tokens": responses + int(batch["prompt_length"].sum())}


def rates(metrics: Metrics, workers: int) -> Metrics:
    if "perf/total_num_tokens" not in metrics:
        return {}
    seconds = metrics["timing_s/step"]
    return {
        "perf/throughput": metrics["perf/total_num_tokens"] / seconds / workers,
        "perf/response_tokens_per_s": metrics["perf/response_tokens"] / seconds,
    }


def forward_flops(model: Architecture, work: Work) -> tuple[float, float]:
    """In products with weights, and in attention."""
    used = model.experts_per_token / max(1, model.experts)
    weights = sum(layer.split + layer.whole + layer.adapters + layer.experts * used for layer in model.layers)
    attention = sum(layer.attention.queries * layer.attention.both for layer in model.layers)
    return 2 * (weights * work.tokens + model.vocab * model.hidden * work.scored), 2 * attention * work.attended


class Utilisation:
    """The FLOPs that the actor's updates cannot do without, over what the workers could have done in that time."""

    def __init__(self, config: Config) -> None:
        self._model = config.actor_rollout_ref.model

    @functools.cached_property
    def _architecture(self) -> Architecture | None:
        try:
            return read_architecture(self._model, "tokens")
        except HybridRLError:  # An encoder, say. A metric never ends a run.
            return None

    def __call__(self, ranks: Sequence[tuple[Work, float, Load]], seconds: float) -> Metrics:
        works, peaks, (load, *_) = zip(*ranks, strict=True)
        metrics = {"perf/pass_imbalance": load.slowest / load.mean - 1} if len(ranks) > 1 and load.mean else {}
        if self._architecture is None:
            return metrics
        products, attention = forward_flops(self._architecture, functools.reduce(Work.plus, works))
        flops = products * (2 if self._model.uses_lora else 3) + 3 * attention  # Frozen weights get no gradient.
        return metrics | {"perf/mfu/actor": flops / seconds / sum(peaks)}


@contextmanager
def profiled(placement: Placement, step: int) -> Iterator[None]:
    config = placement.config
    if step not in config.trainer.profile_steps:
        yield
        return
    pools = {group.pool: group for group in reversed(placement.groups)}
    profilers = {group.worker_cls.__name__: WorkerGroup(pool, ProfilerWorker) for pool, group in pools.items()}
    for profiler in profilers.values():
        profiler.start()
    yield
    folder = Path(config.trainer.default_local_dir, "profiles").expanduser().resolve()
    for role, profiler in profilers.items():
        profiler.stop(str(folder / f"step_{step}_{role}"))
