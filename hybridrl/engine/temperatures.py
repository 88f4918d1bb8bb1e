"""Passes over a batch whose rows have different temperatures, or teachers: one for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hybridrl.engine.base import Engine, LossFn, MicroBatching
from hybridrl.engine.passes import from_all_ranks
from hybridrl.protocol import DataProto


def _parts(engine: Engine, batch: DataProto, outputs: Sequence[str]) -> Iterator[np.ndarray]:
    """Every rank goes through every rank's settings, since passes are collective."""
    temperatures = batch["temperature"].tolist() if "temperature" in batch else [0.0] * len(batch)
    teachers = batch["teacher"].tolist() if engine.teachers and "kl" in outputs else [0] * len(batch)
    own = list(zip(temperatures, teachers, strict=True))
    for temperature, teacher in sorted(set().union(*from_all_ranks(set(own)))) or [(0.0, 0)]:
        engine.reference = engine.teachers[teacher] if engine.teachers else engine.reference
        for each in filter(None, (engine, engine.reference)) if temperature else ():
            each.set_temperature(temperature)
        yield np.flatnonzero([setting == (temperature, teacher) for setting in own])


def _is_uniform(engine: Engine, batch: DataProto) -> bool:
    return "temperature" not in batch and not engine.teachers


def _joined(parts: list[tuple[np.ndarray, dict[str, Any]]]) -> dict[str, Any]:
    order, joined = np.argsort(np.concatenate([rows for rows, _ in parts])), {}
    for name, first in parts[0][1].items():
        pieces = [outputs[name] for _, outputs in parts]
        if torch.is_tensor(first):
            joined[name] = torch.cat(pieces)[order]
        else:
            rows: Any = [row for piece in pieces for row in piece]
            joined[name] = [rows[i] for i in order]  # type: ignore[assignment]
    return joined


def infer(engine: Engine, batch: DataProto, outputs: Sequence[str], micro: MicroBatching) -> dict[str, Any]:
    if _is_uniform(engine, batch):
        return engine.infer(batch, outputs, micro)
    return _joined([(rows, engine.infer(batch[rows], outputs, micro)) for rows in _parts(engine, batch, outputs)])


def forward_backward(
    engine: Engine, batch: DataProto, loss: LossFn, micro: MicroBatching, observe: Sequence[str] = ()
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if _is_uniform(engine, batch):
        return engine.forward_backward(batch, loss, micro, observe)
    totals: dict[str, float] = {}
    observed = []
    for rows in _parts(engine, batch, loss.outputs):
        metrics, seen = engine.forward_backward(batch[rows], loss, micro, observe)
        totals |= {name: totals.get(name, 0) + value for name, value in metrics.items()}
        observed.append((rows, seen))
    return totals, _joined(observed)
