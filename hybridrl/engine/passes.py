"""What a pass over a batch is for any engine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hybridrl.engine.packing import Row

# A rank that has run out of rows computes this, so that it keeps joining the others' collectives.
FILLER = [Row(np.zeros(2, np.int64), 1, np.zeros(1, np.int64))]


def in_step(rows: Sequence[Row], plan: list[list[int]]) -> Iterator[tuple[list[int], list[Row]]]:
    """The row numbers and rows of each micro-batch, then fillers until every rank has had as many, and at least one."""
    count = torch.tensor(max(1, len(plan)))
    dist.all_reduce(count, dist.ReduceOp.MAX)
    for picked in plan + [[]] * (int(count) - len(plan)):
        yield picked, [rows[i] for i in picked] or FILLER


def add_metrics(totals: dict[str, Any], metrics: Mapping[str, Any]) -> None:
    for name, value in metrics.items():
        totals[name] = totals.get(name, 0) + (value.detach() if torch.is_tensor(value) else value)


def sum_over_ranks(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Collective. A rank whose rows another rank reports passes none."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, {name: float(value) for name, value in metrics.items()})
    return {name: sum(part.get(name, 0.0) for part in gathered) for each in gathered for name in each}
