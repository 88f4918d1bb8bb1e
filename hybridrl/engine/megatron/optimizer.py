"""The distributed optimizer.

Megatron's buffers sum the gradients into each rank's stretch, and gather the new weights from it. The step between is
the optimizer that the config names, as under FSDP2, because Megatron's own class takes only Adam.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from hybridrl.config.sections.megatron import MegatronConfig
from hybridrl.config.sections.model import OptimConfig
from hybridrl.engine.megatron.layout import Layout
from hybridrl.engine.megatron.model import Chunk
from hybridrl.engine.megatron.placement import Placement, Slice, whole_slice
from hybridrl.engine.megatron.support import ON_HOST, without_tuning
from hybridrl.engine.optimizer import build_optimizer
from hybridrl.errors import ConfigError


class SlicedOptimizer:
    """`slices` are this rank's master weights, in float32."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        placements: Sequence[Placement],
        layout: Layout,
        megatron: MegatronConfig,
        optim: OptimConfig,
    ) -> None:
        if optim.optimizer.lower() in ("adafactor", "lbfgs", "muon"):
            raise ConfigError(f"optim.optimizer={optim.optimizer} needs whole matrices, and Megatron splits them.")
        self.clip = optim.clip_grad
        replicas = max(layout.groups.dp_cp.size(), layout.groups.expt_dp.size())
        self._distributed = megatron.use_distributed_optimizer and replicas > 1
        self._frees_gradient, self._has_gradient = megatron.grad_offload or megatron.param_offload, True
        config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=self._distributed)
        self._wrapped = [DistributedDataParallel(chunk.config, config, chunk) for chunk in chunks]
        trained = {each.tensor: each for each in placements if each.tensor.requires_grad}
        self._weights = (
            [*self._own(trained)] if self._distributed else [whole_slice(p, layout) for p in trained.values()]
        )
        arguments = optim.override_optimizer_config
        home = "cpu" if arguments.get(ON_HOST) else None
        # In float32 and on the device, a master weight is the model's own.
        self.slices = [each._replace(data=each.data.to(home, torch.float32)) for each in self._weights]
        self.inner = build_optimizer([each.data for each in self.slices] or [torch.empty(0)], without_tuning(optim))
        self.zero_grad()

    def _own(self, placements: dict[torch.Tensor, Placement]) -> Iterator[Slice]:
        """What the reduce-scatter leaves to this rank: an equal stretch of each bucket."""
        for buffer in (each for chunk in self._wrapped for each in chunk.buffers + chunk.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for parameter, (first, end, number) in buffer.param_index_map.items():
                size = buffer.buckets[number].grad_data.numel() // group.size()
                own = buffer.buckets[number].offset + group.rank() * size
                start, stop = max(first, own) - first, min(end, own + size) - first
                if start < stop:
                    placement = placements[parameter]
                    yield Slice(placement, start, parameter.data.view(-1)[start:stop], not placement.is_copy)

    def own_tensors(self) -> list[torch.Tensor]:
        """The optimizer's memory, without what it shares with the model."""
        masters = [a.data for a, b in zip(self.slices, self._weights, strict=True) if a.data is not b.data]
        return masters + [v for state in self.inner.state.values() for v in state.values() if torch.is_tensor(v)]

    def expect_gradient(self) -> None:
        if not self._has_gradient:
            for chunk in self._wrapped:
                chunk.restore_grad_buffers()
        self._has_gradient = True

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float = 1.0) -> float:
        self.expect_gradient()
        finalize_model_grads(self._wrapped)
        gradients = [_gradient(each) for each in self.slices]
        for gradient in gradients if loss_scale != 1 else ():
            gradient.div_(loss_scale)
        squares = torch.zeros((), dtype=torch.float64, device=next(self._wrapped[0].parameters()).device)
        for each, gradient in zip(self.slices, gradients, strict=True):
            if each.speaks:
                squares += _sum_of_squares(gradient)
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if math.isfinite(norm):
            for each, gradient in zip(self.slices, gradients, strict=True):
                each.data.grad = (gradient.mul_(self.clip / (norm + 1e-6)) if norm > self.clip else gradient).to(
                    each.data.device
                )
            for group in self.inner.param_groups:
                group["lr"] = lr
            self.inner.step()
            self.publish()
        self.zero_grad()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        """Collective: give the model the master weights."""
        for master, weight in zip(self.slices, self._weights, strict=True):
            if master.data is not weight.data:
                weight.data.copy_(master.data)
        for chunk in self._wrapped if self._distributed else ():
            chunk.start_param_sync(force_sync=True)

    def zero_grad(self) -> None:
        self.inner.zero_grad(set_to_none=True)
        for chunk in self._wrapped if self._has_gradient else ():
            chunk.zero_grad_buffer()
            if self._frees_gradient:
                chunk.offload_grad_buffers()
        self._has_gradient = not self._frees_gradient


def _gradient(own: Slice) -> torch.Tensor:
    parameter: Any = own.placement.tensor
    return parameter.main_grad.view(-1)[own.start :][: len(own.data)]


def _sum_of_squares(flat: torch.Tensor) -> torch.Tensor:
    """In short rows, then in double: one long float32 sum would depend on the layout."""
    rows, rest = flat.split([len(flat) - len(flat) % 1024, len(flat) % 1024])
    return torch.cat([torch.linalg.vector_norm(rows.view(-1, 1024), dim=1), rest]).double().square().sum()
