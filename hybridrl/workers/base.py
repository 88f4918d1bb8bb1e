"""What all roles with a model share."""

from pathlib import Path
from typing import Any

import torch

from hybridrl.config import Config, TrainedRoleConfig
from hybridrl.config.megatron import MegatronConfig
from hybridrl.config.model import FSDPConfig, ModelConfig, OptimConfig
from hybridrl.config.plan import MicroLimit, update_limit
from hybridrl.data import load_tokenizer
from hybridrl.engine import Engine, LossFn, MicroBatching
from hybridrl.engine.base import ROUTING, TOKEN_COLUMNS, Head
from hybridrl.engine.device import reuse_host_memory
from hybridrl.engine.fsdp import FSDPEngine
from hybridrl.protocol import DataProto
from hybridrl.single_controller import Dispatch, Place, Worker, register


def engine_class(strategy: str) -> Any:
    if strategy == "fsdp2":
        return FSDPEngine
    from hybridrl.engine.megatron import MegatronEngine

    return MegatronEngine


def layout_of(role: Any, strategy: str) -> FSDPConfig | MegatronConfig:
    """The section of a role that its back end reads."""
    return role.megatron if strategy == "megatron" else role.get("fsdp") or role.fsdp_config


class ModelWorker(Worker):
    """A model that infers, and with `optim` also learns."""

    tokenizer: Any = None  # Saved with the model, if set.

    def __init__(
        self,
        config: Config,
        model: ModelConfig,
        fsdp: FSDPConfig | MegatronConfig,
        optim: OptimConfig | None,
        limit: MicroLimit,
        strategy: str | None = None,
        **engine_options: Any,
    ) -> None:
        super().__init__()
        self.init_process_group()
        if self.device.type == "cpu":
            reuse_host_memory()
        torch.manual_seed(config.trainer.seed)  # Every rank must make the same new weights before sharding.
        self.fsdp = fsdp
        self.micro = self.infer_micro = MicroBatching(*limit)
        self.engine_cls = engine_class(strategy or config.actor_rollout_ref.actor.strategy)
        self.engine: Engine = self.engine_cls(model, fsdp, optim, self.device, **engine_options)
        self.places["data"] = Place(self.engine.data_rank, self.engine.reports)
        self.offload()

    def onload(self, optimizer: bool = False) -> None:
        self.engine.to(self.device, model=self.fsdp.param_offload, optimizer=optimizer and self.fsdp.optimizer_offload)

    @register(Dispatch.ONE_TO_ALL)
    def offload(self) -> None:
        """Move to the host what the config says. `update` leaves this to its caller, who knows if more will follow."""
        if self.fsdp.param_offload or self.fsdp.optimizer_offload:
            self.engine.to("cpu", model=self.fsdp.param_offload, optimizer=self.fsdp.optimizer_offload)

    @register(Dispatch.DP_COMPUTE_PROTO, reads=TOKEN_COLUMNS)
    def infer(self, batch: DataProto, **names: str) -> DataProto:
        """`infer(batch, column="output")` returns the model's per-token output as that column."""
        self.onload()
        outputs = self.engine.infer(batch, list(names.values()), self.infer_micro)
        self.offload()
        result = DataProto.from_dict({column: outputs[name] for column, name in names.items() if name != ROUTING})
        for column in (column for column, name in names.items() if name == ROUTING):
            result[column] = outputs[ROUTING]
        return result

    @register(Dispatch.DP_COMPUTE_PROTO)
    def update(self, batch: DataProto, loss: LossFn, lr: float) -> dict[str, Any]:
        """One optimizer step on a mini-batch. Every rank returns the loss's metrics and `grad_norm`."""
        self.onload(optimizer=True)
        metrics, _ = self.engine.forward_backward(batch, loss, self.micro)
        return metrics | {"grad_norm": self.engine.optimizer_step(lr)}

    @register(Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, path: str) -> None:
        self.engine.save(path)
        if self.rank == 0 and self.tokenizer is not None:
            self.tokenizer.save_pretrained(Path(path, "huggingface"))


class TrainedWorker(ModelWorker):
    """A model that learns beside the actor, on the actor's tokens."""

    def __init__(self, config: Config, role: TrainedRoleConfig, head: Head = "tokens") -> None:
        self.tokenizer = tokenizer_of(config.actor_rollout_ref.model)
        options = {"vocab_size": len(self.tokenizer), "temperature": config.actor_rollout_ref.rollout.temperature}
        limit = update_limit(role, config.trainer.device)
        layout = layout_of(role, role.strategy)
        super().__init__(config, role.model, layout, role.optim, limit, role.strategy, head=head, **options)


def tokenizer_of(model: ModelConfig) -> Any:
    path = model.tokenizer_path or model.path
    return load_tokenizer(path, trust_remote_code=model.trust_remote_code, chat_template=model.custom_chat_template)
