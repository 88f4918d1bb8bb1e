"""A training rank's side of a weight update: an engine's stream of tensors, carried into a rollout."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from hybridrl.config import Config
from hybridrl.engine import Engine
from hybridrl.engine.device import resolve_dtype
from hybridrl.engine.hf.model import distinct_weights, empty_model
from hybridrl.rollout.base import Rollout
from hybridrl.rollout.server.weights import ServedModel
from hybridrl.transport.buckets import Summed, Weights, drain
from hybridrl.transport.files import write_adapter, write_files
from hybridrl.transport.request import TransportError, WeightUpdateRequest
from hybridrl.transport.sender import Sender


class WeightUpdateAck(NamedTuple):
    """What one rank sent, and what its rollout says that it now holds."""

    sent_version: int
    sent: dict[str, int]
    held_version: int | None
    held: dict[str, int]


def send_in_place(weights: Iterable[tuple[str, torch.Tensor]], rollout: Rollout, version: int) -> WeightUpdateAck:
    """To a rollout in the same process. One gathered tensor exists at a time."""
    stream = Summed(weights)
    rollout.load_weights(stream, version)
    return WeightUpdateAck(version, stream.finish(), rollout.version, rollout.checksums())


class WeightSource:
    """To rollouts in other processes."""

    def __init__(self, config: Config, engine: Engine, rank: int, address: str, device: torch.device) -> None:
        self._roles, self._engine, self._rank, self._device = config.actor_rollout_ref, engine, rank, device
        self._address = address

    @functools.cached_property
    def sender(self) -> Sender:
        return Sender(self._address, self._device)

    @functools.cached_property
    def _served(self) -> ServedModel | None:
        model, rollout = self._roles.model, self._roles.rollout
        native = rollout.name == "native"
        return None if native else ServedModel(model, rollout, resolve_dtype(model.compute_dtype, self._device))

    @functools.cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        model = self._roles.model
        shapes = empty_model(model, resolve_dtype(model.compute_dtype, self._device), torch.device("meta"))
        return {name: weight.dtype for name, weight in distinct_weights(shapes)}

    def sends(self, transport: str) -> bool:
        return transport == "ipc" or self._rank == 0

    def send(
        self, update: WeightUpdateRequest, dtypes: Mapping[str, torch.dtype], changed_only: bool
    ) -> dict[str, int] | None:
        """Every rank calls it, to gather. Those that send return the checksums."""
        gathered = iter(self._gather(update, dtypes, changed_only))
        try:
            if not self.sends(update.transport):
                drain(gathered)
                return None
            stream = Summed(self._served.convert(gathered) if self._served and not update.adapter else gathered)
            self._deliver(stream, update)
            return stream.finish()
        except (TransportError, OSError):
            drain(gathered)  # The other ranks are in the same gathers, and training must be able to go on.
            raise

    def _gather(self, update: WeightUpdateRequest, dtypes: Mapping[str, torch.dtype], changed_only: bool) -> Weights:
        if update.adapter is not None:
            yield from self._engine.adapter_weights()
        elif self._served and self._engine.servers_apply_adapter:
            with self._engine.without_adapter():
                yield from self._engine.named_weights(dtypes)
        else:
            yield from self._engine.named_weights(dtypes, changed_only=changed_only)

    def _deliver(self, stream: Weights, update: WeightUpdateRequest) -> None:
        size = self._roles.rollout.sync.bucket_bytes
        if update.folder is None:
            return self.sender.send(stream, update, size)
        try:
            if update.adapter is not None:
                write_adapter(update.adapter, stream, Path(update.folder))
            elif self._served:
                self._served.write(stream, Path(update.folder))
            else:
                write_files(stream, Path(update.folder), size)
        except OSError as error:
            raise TransportError(f"Cannot write weights to actor_rollout_ref.rollout.sync.folder: {error}") from None
