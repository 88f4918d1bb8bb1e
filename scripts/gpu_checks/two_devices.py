"""What needs two processes: FSDP2's collectives, shared memory between processes, and the weight broadcast."""

import time
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from hybridrl import DataProto
from hybridrl.config.model import FSDPConfig, OptimConfig, TrainedModelConfig
from hybridrl.engine.fsdp import FSDPEngine
from hybridrl.single_controller.cluster import environment, loopback_collectives
from hybridrl.single_controller.peer_access import has_peer_access, nccl_switches
from hybridrl.transport import mailbox
from hybridrl.transport.buckets import Summed
from hybridrl.transport.order import Order
from hybridrl.transport.receiver import receive
from hybridrl.transport.sender import Sender


class Likelihood:
    outputs, columns = ("log_probs",), ()

    def __call__(self, outputs: dict[str, torch.Tensor], batch: Any, info: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        return -outputs["log_probs"].sum() / 256, {}


def _device(kind: str, index: int) -> torch.device:
    if kind == "cpu":
        return torch.device(kind)
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _gradient_norm(store: dist.Store, rank: int, ranks: int, device: torch.device, model: str) -> float:
    backend = (
        "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    try:
        engine = FSDPEngine(TrainedModelConfig(model, compute_dtype="float32"), FSDPConfig(), OptimConfig(), device)
        tokens = torch.randint(1, 500, (8, 64), generator=torch.Generator().manual_seed(0))[rank::ranks]
        rows = {"prompts": tokens[:, :32], "responses": tokens[:, 32:], "attention_mask": torch.ones_like(tokens)}
        engine.forward_backward(DataProto.from_dict(rows), Likelihood())  # type: ignore[arg-type]
        return engine.optimizer_step(0.0)
    finally:
        dist.destroy_process_group()


def _peer(kind: str, tasks: Any, answers: Any) -> None:
    while task := tasks.get():
        name, index, argument = task
        device = _device(kind, index)
        if name == "receive":
            answers.put(receive(argument, 0, device, lambda weights: sum(1 for _ in weights))["checksums"])
        else:
            _gradient_norm(mailbox.connect(*argument[0]), 1, 2, device, argument[1])


def check(kind: str, model: str, megabytes: int) -> list[str]:
    several = kind == "cpu" or torch.accelerator.device_count() > 1
    switches = nccl_switches([has_peer_access()]) if kind == "cuda" else {}
    lines, device, context = (
        [f"NCCL switches {switches}"] if switches else [],
        _device(kind, 0),
        mp.get_context("spawn"),
    )
    tasks, answers = context.Queue(), context.Queue()
    with environment(loopback_collectives() | switches):
        (peer := context.Process(target=_peer, args=(kind, tasks, answers), daemon=True)).start()
        weights = {f"w{i}": torch.randn(megabytes << 14, device=device) for i in range(16)}
        sender = Sender("127.0.0.1", device)
        for transport, index in [("ipc", 0), ("collective", 1)][: 1 + several]:
            for attempt in range(2):  # The first also waits for the process, and for the communicator.
                order = Order(transport, f"{transport}{attempt}", 0, 120, [sender.address], group="check")
                tasks.put(("receive", index, asdict(order)))
                start = time.monotonic()
                sender.send(sent := Summed(weights.items()), order, (megabytes << 20) // 5)
                rate = megabytes / (time.monotonic() - start)
                assert answers.get(timeout=120) == sent.finish(), f"{transport} changed the weights"
            lines.append(f"{transport} {rate:.0f} MiB/s")
        if several:
            store, port = mailbox.serve("127.0.0.1")
            tasks.put(("train", 1, (("127.0.0.1", port), model)))
            two, one = _gradient_norm(store, 0, 2, device, model), _gradient_norm(dist.HashStore(), 0, 1, device, model)
            assert abs(two - one) < 1e-3 * one, f"gradient norms {two} on two devices and {one} on one"
            lines.append(f"FSDP2 gradient norms {two:.6g} on two devices and {one:.6g} on one")
        else:
            lines.append("the broadcast and FSDP2 across devices were skipped, for want of a second one")
        tasks.put(None)
        peer.join(60)
    return lines
