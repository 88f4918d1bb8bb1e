"""The FSDP2 engine."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from hybridrl.config.model import FSDPConfig, ModelConfig, OptimConfig, TrainedModelConfig
from hybridrl.engine import sharded_state
from hybridrl.engine.base import Engine, Head, LossFn, MicroBatching
from hybridrl.engine.device import release_cached_memory, resolve_dtype
from hybridrl.engine.hf_model import distinct_weights, load_model, recompute_layers
from hybridrl.engine.logprobs import LogitMap
from hybridrl.engine.lora import Lora
from hybridrl.engine.optimizer import build_optimizer
from hybridrl.engine.packing import Row, plan_micro_batches, read_rows
from hybridrl.engine.passes import add_metrics, in_step, sum_over_ranks
from hybridrl.engine.token_model import TokenModel
from hybridrl.errors import HybridRLError
from hybridrl.protocol import DataProto

logger = logging.getLogger(__name__)


class FSDPEngine(Engine):
    """A Hugging Face model sharded over the default process group. Without `optim` it only infers."""

    def __init__(
        self,
        model: ModelConfig,
        fsdp: FSDPConfig,
        optim: OptimConfig | None,
        device: torch.device,
        *,
        head: Head = "tokens",
        vocab_size: int | None = None,
        temperature: float = 1.0,
        label: int = 0,
    ) -> None:
        self.config, self.optim, self.device = model, optim, device
        self.data_rank, self.reports = dist.get_rank(), True
        self.dtype = resolve_dtype(model.compute_dtype, device)
        self.master_dtype = torch.float32 if optim else self.dtype
        self.model = load_model(model, self.master_dtype, head)
        self.lora = Lora(self.model, model) if isinstance(model, TrainedModelConfig) and model.uses_lora else None
        self.model.train(optim is not None)
        rows = self.model.get_input_embeddings().weight.shape[0]
        logit_map = LogitMap.of(self.model.config, min(vocab_size or rows, rows), temperature)
        self.module = TokenModel(self.model, head, logit_map, model.share_prefixes, label)
        if optim is None:
            self.module.requires_grad_(False)
        elif self._recomputes():
            recompute_layers(self.model)
        # With one rank and one precision there is nothing to gather or cast, and FSDP would only copy.
        if dist.get_world_size() > 1 or self.master_dtype != self.dtype:
            self._shard(fsdp)
        self.module.to(device)
        notes = self.module.choose_route(model.use_remove_padding, model.use_fused_kernels, self.dtype, self._reset)
        for note in notes if dist.get_rank() == 0 else ():
            logger.warning("%s %s.", model.path, note)
        self.optimizer = build_optimizer(self._trainable(), optim) if optim else None

    def _recomputes(self) -> bool:
        wanted = self.config.enable_gradient_checkpointing
        return self.device.type != "cpu" and self.model.supports_gradient_checkpointing if wanted is None else wanted

    def _trainable(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def _shard(self, fsdp: FSDPConfig) -> None:
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (dist.get_world_size(),)),
            "mp_policy": MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        }
        blocks = set(self.model._no_split_modules or ())
        for module in reversed(list(self.model.modules())):
            if type(module).__name__ in blocks:
                fully_shard(module, reshard_after_forward=fsdp.reshard_after_forward, **options)
        fully_shard(self.module, **options)  # Embeddings and output layer, which may be tied, share this group.
        for sharded in self._sharded():
            # Losses are already normalised by the whole mini-batch, so gradients are summed, not averaged.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def _sharded(self) -> list[FSDPModule]:
        return [module for module in self.module.modules() if isinstance(module, FSDPModule)]

    def _reset(self) -> None:
        """Free gathered weights and forget the pass, which no backward pass will finish."""
        if isinstance(self.module, FSDPModule):
            self.module.reset_iter_state()
        for sharded in self._sharded():
            sharded.reshard()
        if isinstance(self.reference, FSDPEngine):
            self.reference._reset()

    def _micro_batches(self, batch: DataProto, micro: MicroBatching | None) -> Iterator[tuple[list[int], list[Row]]]:
        rows = read_rows(batch)
        plan = plan_micro_batches(
            rows, micro or MicroBatching(), packed=self.module.packed, share=self.module.share_prefixes
        )
        return in_step(rows, plan)

    def _forward(self, rows: list[Row], width: int, outputs: Sequence[str]) -> dict[str, torch.Tensor]:
        if "kl" not in outputs:
            return self.module(rows, width, outputs)
        second = self.reference or (self if self.lora else None)
        if not isinstance(second, FSDPEngine) or not (self.module.chunked_head and second.module.chunked_head):
            raise HybridRLError("The exact KL needs a reference policy, and use_fused_kernels to work for both models.")
        with torch.no_grad(), second.without_adapter():
            other = second.module(rows, width, ["readout"])["readout"]
        return self.module(rows, width, outputs, other)

    def without_adapter(self) -> AbstractContextManager[None]:
        return self.lora.disabled() if self.lora else nullcontext()

    @torch.no_grad()
    def infer(
        self, batch: DataProto, outputs: Sequence[str] = ("log_probs",), micro: MicroBatching | None = None
    ) -> dict[str, torch.Tensor]:
        width = batch["responses"].shape[1]
        results = {name: torch.zeros(len(batch), width, device=self.device) for name in outputs}
        for picked, rows in self._micro_batches(batch, micro):
            for name, values in self._forward(rows, width, outputs).items():
                results[name][picked] = values[: len(picked)]
        self._reset()
        return {name: values.cpu() for name, values in results.items()}

    def forward_backward(
        self, batch: DataProto, loss_fn: LossFn, micro: MicroBatching | None = None, observe: Sequence[str] = ()
    ) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
        width = batch["responses"].shape[1]
        columns = {name: batch[name].to(self.device) for name in loss_fn.columns if name in batch}
        observed = {name: torch.zeros(len(batch), width, device=self.device) for name in observe}
        totals: dict[str, Any] = {}
        for picked, rows in self._micro_batches(batch, micro):
            outputs = self._forward(rows, width, list(dict.fromkeys([*loss_fn.outputs, *observe])))
            if not picked:
                (0 * outputs[loss_fn.outputs[0]].sum()).backward()
                continue
            loss, metrics = loss_fn(
                {name: outputs[name] for name in loss_fn.outputs},
                {name: column[picked] for name, column in columns.items()},
                batch.meta_info.get("global_batch_info", {}),
            )
            loss.backward()
            add_metrics(totals, metrics)
            for name in observe:
                observed[name][picked] = outputs[name].detach()
        if "kl" in loss_fn.outputs:
            self._reset()
        return sum_over_ranks(totals), {name: values.cpu() for name, values in observed.items()}

    @torch.no_grad()
    def optimizer_step(self, lr: float) -> float:
        assert self.optimizer is not None and self.optim is not None, "This engine only infers."
        gradients = [_local(parameter.grad) for parameter in self._trainable() if parameter.grad is not None]
        # Row by row, then in double: one float32 sum over a whole embedding would depend on how it is sharded.
        squares = torch.cat([torch.linalg.vector_norm(g, dim=-1).flatten() for g in gradients]).double().square().sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if math.isfinite(norm):
            if norm > self.optim.clip_grad:
                torch._foreach_mul_(gradients, self.optim.clip_grad / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.zero_grad()
        return norm

    def zero_grad(self) -> None:
        self.module.zero_grad(set_to_none=True)

    def named_weights(
        self, dtypes: Mapping[str, torch.dtype] | None = None, *, changed_only: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        dtypes = dtypes or {}
        for name, weight in distinct_weights(self.model):
            if self.lora is None:
                yield name, self._whole(weight, dtypes.get(name))
            elif changed_only and not self.lora.changes(name):
                continue
            elif merged := self.lora.merged(name, weight, self._whole):
                yield merged[0], merged[1].to(dtype=dtypes.get(merged[0]))

    def adapter_config(self) -> dict[str, Any] | None:
        return self.lora.json() if self.lora else None

    def adapter_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self.lora is None:
            raise HybridRLError("This model has no adapter.")
        for name, saved in self.lora.saved_names.items():
            yield saved, self._whole(self.model.get_parameter(name))

    def _whole(self, weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = weight.detach().to(self.device, dtype)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def to(self, device: torch.device | str, *, model: bool = True, optimizer: bool = True) -> None:
        if model:
            self.module.to(device)
        if optimizer and self.optimizer is not None:
            for state in self.optimizer.state.values():
                state.update({key: v.to(device) for key, v in state.items() if torch.is_tensor(v) and v.ndim})
        if torch.device(device).type == "cpu":
            release_cached_memory(self.device)

    def save(self, path: str) -> None:
        # Every rank takes part in each gather, but only the first keeps the result.
        weights = {name: tensor.cpu() for name, tensor in self.named_weights() if dist.get_rank() == 0}
        if dist.get_rank() == 0:
            self.model.save_pretrained(Path(path, "huggingface"), state_dict=weights)
        if self.lora:
            trained = {name: tensor.cpu() for name, tensor in self.adapter_weights()}
            if dist.get_rank() == 0:
                self.lora.save(trained, Path(path, "lora_adapter"))

    def save_state(self, path: str, background: bool = False) -> Callable[[], None]:
        return sharded_state.save(self.model, self.optimizer, path, background)

    def load_state(self, path: str) -> None:
        sharded_state.load(self.model, self.optimizer, path)

    @torch.no_grad()
    def load(self, path: str) -> None:
        if self.lora:
            source = self.lora.read(Path(path, "lora_adapter"))
        else:
            saved = replace(self.config, path=str(Path(path, "huggingface")))
            source = load_model(saved, self.master_dtype, self.module.head).state_dict()
        for name, weight in distinct_weights(self.model):
            if self.lora and not weight.requires_grad:
                continue
            whole = source[name].to(weight.device)
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.copy_(whole)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
