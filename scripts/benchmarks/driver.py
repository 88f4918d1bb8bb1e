"""What a training step costs the driver, at full size and at a tenth of it. It needs Linux, for /proc.

The loop, Ray, dispatch and scoring are the real ones. The workers hold no model: they read what a real one reads, and
return tensors of the right shapes. Arguments that hold `=` are config overrides:

    python scripts/benchmarks/driver.py algorithm.adv_estimator=gae
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MixtralConfig, PreTrainedTokenizerFast

from hybridrl import DataProto
from hybridrl.config import Config, load_config
from hybridrl.engine.base import ROUTING, TOKEN_COLUMNS, Load
from hybridrl.resharding.transport import WeightUpdateAck
from hybridrl.rollout import GenerationRequest, GenerationResult
from hybridrl.rollout.batch import results_to_batch
from hybridrl.single_controller import RayResourcePool, Worker, ray_session
from hybridrl.single_controller.ray_actor import ObjectHandle
from hybridrl.trainer import Placement, PPOTrainer
from hybridrl.workers import ActorRolloutWorker, CriticWorker, RefPolicyWorker

SAMPLES, MINI_BATCHES, CHARACTERS_PER_TOKEN = 8, 4, 4
REWARD = "def compute_score(solution_str):\n    return float(solution_str[0] in '13579')\n"


class Light:
    """Stands in for everything that a role does with its model."""

    def __init__(self, config: Config, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self)  # type: ignore[arg-type]
        self.config, self.engine = config, SimpleNamespace(passes_load=Load(), as_reference=contextlib.nullcontext)

    def infer(self, batch: DataProto, **names: str) -> DataProto:
        read(batch, TOKEN_COLUMNS)
        mask = batch["response_mask"]
        return DataProto.from_dict({name: -torch.rand(mask.shape) * mask for name in names})

    def update(self, batch: DataProto, loss: Any, lr: float, *flags: bool) -> dict[str, Any]:
        read(batch, [*TOKEN_COLUMNS, *loss.columns, "rollout_log_probs", "weight_versions", ROUTING])
        return {"grad_norm": 1.0}

    def describe_model(self) -> dict[str, Any]:
        return {"learns": False, "source": "", "identity": {}}

    def offload(self) -> None:
        pass


def read(batch: DataProto, names: Sequence[str]) -> None:
    for name in names:
        assert name not in batch or len(batch[name]) == len(batch)


class LightActor(Light, ActorRolloutWorker):
    async def generate_sequences(self, prompts: DataProto, *options: Any) -> DataProto:
        return await asyncio.to_thread(self._generate, prompts)

    def _generate(self, prompts: DataProto) -> DataProto:
        data = self.config.data
        size, routed = data.max_response_length, self.config.actor_rollout_ref.actor.router_replay.mode == "R3"
        requests = list(map(GenerationRequest, prompts["prompt_ids"], prompts["sampling"], prompts["seed"].tolist()))
        results = []
        for request in requests:
            random: Any = np.random.default_rng(request.seed)
            result = GenerationResult(random.integers(1, 10**5, size), -random.random(size), [0] * size, "stop")
            if routed:
                result.routed_experts = random.integers(0, 64, (len(request.prompt_ids) + size - 1, 2, 2), np.int16)
            results.append(result)
        tokenizer = SimpleNamespace(
            pad_token_id=0, decode=lambda ids, **_: str(ids[0]).ljust(CHARACTERS_PER_TOKEN * len(ids))
        )
        return results_to_batch(requests, results, tokenizer, data.max_prompt_length, size)

    def compute_log_prob(self, batch: DataProto, *args: Any, **kwargs: Any) -> DataProto:
        return self.infer(batch, old_log_probs="log_probs")

    def release_rollout(self) -> None:
        pass

    def sync_weights(self, *args: Any, **kwargs: Any) -> WeightUpdateAck:
        return WeightUpdateAck(0, {}, 0, {})


class LightReference(Light, RefPolicyWorker):
    pass


class LightCritic(Light, CriticWorker):
    pass


@dataclass
class Cost:
    seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    sent: int = 0
    received: int = 0
    fetched: int = 0  # From the object store.


@contextlib.contextmanager
def counting_bytes(pool: RayResourcePool, cost: Cost) -> Iterator[None]:
    submit, fetch = pool.submit, ObjectHandle.fetch

    def counted_submit(role: str, method: str, calls: Sequence[Any], *args: Any) -> Callable[[], list[Any]]:
        cost.sent += sum(len(cloudpickle.dumps(call)) for call in calls)
        wait = submit(role, method, calls, *args)

        def counted_wait() -> list[Any]:
            results = wait()
            cost.received += sum(len(cloudpickle.dumps(result)) for result in results)
            return results

        return counted_wait

    def counted_fetch(handle: ObjectHandle) -> Any:
        cost.fetched += len(cloudpickle.dumps(piece := fetch(handle)))
        return piece

    with mock.patch.object(pool, "submit", counted_submit), mock.patch.object(ObjectHandle, "fetch", counted_fetch):
        yield


@contextlib.contextmanager
def measuring(cost: Cost) -> Iterator[None]:
    """The CPU time of all this process's threads, and how far its resident memory rises."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse, unseen, what the last one freed.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak(), time.process_time()
    yield
    cost.seconds.append(time.process_time() - start)
    cost.memory.append(peak() - before)


def measure(pool: RayResourcePool, prompts: int, tokens: int, steps: int, overrides: Sequence[str] = ()) -> Cost:
    """One step in which bytes are counted, which slows it, and then `steps` that are timed."""
    cost = Cost()
    stand_ins = {ActorRolloutWorker: LightActor, RefPolicyWorker: LightReference, CriticWorker: LightCritic}

    class Measured(PPOTrainer):
        def init_workers(self, placement: Placement) -> None:
            placement.shared_pool, group = pool, placement.group
            with mock.patch.object(placement, "group", lambda cls, *args, **kw: group(stand_ins[cls], *args, **kw)):
                super().init_workers(placement)

        def fit(self) -> None:
            with contextlib.suppress(StopIteration):
                super().fit()

        def step(self) -> dict[str, float]:
            with counting_bytes(pool, cost):
                super().step()
            for _ in range(steps):
                with measuring(cost):
                    super().step()
            raise StopIteration  # There is no model to save.

    with tempfile.TemporaryDirectory() as folder:
        config = load_config([*write_run(Path(folder), prompts, tokens), *overrides])
        config.trainer.n_gpus_per_node = pool.world_size
        config.trainer.report_groups = 0  # Few steps of a long run fetch that sample, but the first always would.
        config.trainer.save_minutes, config.trainer.device_memory_gb = 0, 1e6  # No model runs.
        Measured(config).fit()
    return cost


def write_run(folder: Path, prompts: int, tokens: int) -> list[str]:
    """GRPO with a KL loss. Every sequence has its full length, of which the prompt is an eighth."""
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(1000)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0").save_pretrained(folder)
    MixtralConfig(max_position_embeddings=tokens).save_pretrained(folder)
    words = np.random.default_rng(0).integers(300, 1000, (prompts, tokens // 8))
    rows = ({"prompt": " ".join(f"w{word}" for word in row), "data_source": "benchmark"} for row in words)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    return f"""
        data.train_files={folder}/rows.jsonl data.train_batch_size={prompts}
        data.max_prompt_length={tokens // 8} data.max_response_length={tokens - tokens // 8}
        custom_reward_function.path={folder}/reward.py algorithm.adv_estimator=grpo
        actor_rollout_ref.model.path={folder} actor_rollout_ref.rollout.n={SAMPLES}
        actor_rollout_ref.actor.use_kl_loss=true
        actor_rollout_ref.actor.ppo_mini_batch_size={-(-prompts // MINI_BATCHES)}
        trainer.device=cpu trainer.default_local_dir={folder}/run
    """.split()


def report(costs: dict[int, Cost]) -> str:
    figures = {
        size: [median(c.seconds), *(count / 1e6 for count in (median(c.memory), c.sent, c.received, c.fetched))]
        for size, c in costs.items()
    }
    small, large = figures.values()
    lines = ["| sequences | CPU s | peak MB | sent MB | received MB | fetched MB |", "|---|---|---|---|---|---|"]
    lines += [f"| {size} | {row[0]:.3f} | {' | '.join(f'{x:.1f}' for x in row[1:])} |" for size, row in figures.items()]
    ratios = (f"{b / a:.1f}" if a else "" for a, b in zip(small, large, strict=True))
    return "\n".join([*lines, f"| ratio | {' | '.join(ratios)} |"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequences", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="timed steps at each size; the median is given")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    sizes = [round(args.sequences / SAMPLES / 10), args.sequences // SAMPLES]
    with ray_session("local", min_cpus=args.workers), RayResourcePool([args.workers]) as pool:
        costs = {size * SAMPLES: measure(pool, size, args.tokens, args.steps, args.overrides) for size in sizes}
    print(report(costs))


if __name__ == "__main__":
    main()
