"""Dispatch modes: how a call's arguments are split over a group, and its results joined."""

import heapq
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from hybridrl.columns import Ragged
from hybridrl.protocol import DataProto
from hybridrl.registry import Registry

# A group is split, and its prompt computed twice, only to relieve a rank this far above the mean load.
_TOLERATED_LOAD = 1.25


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Callable[[Any], Any]) -> "Call":
        return Call(tuple(map(function, self.args)), {key: function(value) for key, value in self.kwargs.items()})

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


class Scatter(NamedTuple):
    """One call a rank (None leaves the rank out), and the function that joins the results of those called."""

    calls: Sequence[Call | None]
    gather: Callable[[list[Any]], Any] = list


DispatchMode = Callable[[int, Call], Scatter]
DISPATCH_MODES: Registry[DispatchMode] = Registry("dispatch mode")
register_dispatch_mode = DISPATCH_MODES.register


class Dispatch(StrEnum):
    ONE_TO_ALL = "one_to_all"
    ALL_TO_ALL = "all_to_all"
    RANK_ZERO = "rank_zero"
    DP_COMPUTE_PROTO = "dp_compute_proto"


@register_dispatch_mode(Dispatch.ONE_TO_ALL)
def _one_to_all(world_size: int, call: Call) -> Scatter:
    return Scatter([call] * world_size)


@register_dispatch_mode(Dispatch.ALL_TO_ALL)
def _all_to_all(world_size: int, call: Call) -> Scatter:
    if any(not isinstance(value, list | tuple) or len(value) != world_size for value in call.values()):
        raise ValueError(f"Under ALL_TO_ALL each argument is a list with one entry for each of {world_size} ranks.")
    return Scatter([_for_rank(call, rank, lambda value, rank: value[rank]) for rank in range(world_size)])


@register_dispatch_mode(Dispatch.RANK_ZERO)
def _rank_zero(world_size: int, call: Call) -> Scatter:
    return Scatter([call] + [None] * (world_size - 1), lambda results: results[0])


@register_dispatch_mode(Dispatch.DP_COMPUTE_PROTO)
def data_parallel(world_size: int, call: Call) -> Scatter:
    """Split every `DataProto` argument alike. Results with a row for each row come back in the caller's order."""
    batches = [value for value in call.values() if isinstance(value, DataProto)]
    if len({len(batch) for batch in batches}) != 1:
        raise ValueError("A data-parallel call takes one or more DataProto arguments of the same length.")
    first = batches[0]
    if "bond" in first:  # Rows with the same number there are never parted.
        shards = balance(_row_costs(first), first["bond"].numpy(), world_size, may_split=False)
    else:
        shards = balance(_row_costs(first), first["uid"] if "uid" in first else np.arange(len(first)), world_size)

    def shard(value: Any, rank: int) -> Any:
        return value.select_idxs(shards[rank]) if isinstance(value, DataProto) else value

    def gather(results: list[Any]) -> Any:
        if not all(isinstance(result, DataProto) for result in results):
            return results
        joined = DataProto.concat([result for result in results if len(result)] or results)
        if len(joined) and all(len(result) == len(rows) for result, rows in zip(results, shards, strict=True)):
            joined.reorder(np.argsort(np.concatenate(shards)))
        return joined

    return Scatter([_for_rank(call, rank, shard) for rank in range(world_size)], gather)


def _for_rank(call: Call, rank: int, pick: Callable[[Any, int], Any]) -> Call:
    return call.map(lambda value: pick(value, rank))


def _row_costs(batch: DataProto) -> np.ndarray:
    mask = batch.tensor_columns.get("attention_mask")
    if mask is None:
        return np.ones(len(batch))
    return mask.lengths if isinstance(mask, Ragged) else batch["attention_mask"].cpu().numpy().sum(axis=1)


def balance(costs: np.ndarray, groups: np.ndarray, parts: int, may_split: bool = True) -> list[np.ndarray]:
    """Rows for each of `parts` ranks, of about equal cost, with the rows of a group together where that allows."""
    members: dict[Any, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    units = [(float(costs[rows].sum()), rows) for rows in members.values()]
    limit = _TOLERATED_LOAD * float(costs.sum()) / parts
    while True:
        bins: list[tuple[float, int, list[tuple[float, list[int]]]]] = [(0.0, rank, []) for rank in range(parts)]
        for unit in sorted(units, key=lambda unit: -unit[0]):
            load, rank, held = bins[0]
            held.append(unit)
            heapq.heapreplace(bins, (load + unit[0], rank, held))
        overloaded = ([unit for unit in held if len(unit[1]) > 1] for load, _, held in bins if load > limit)
        to_split = [splittable[0] for splittable in overloaded if splittable]
        if not (may_split and to_split):
            by_rank = sorted(bins, key=lambda entry: entry[1])
            return [np.array(sorted(row for _, rows in held for row in rows), dtype=np.int64) for *_, held in by_rank]
        for unit in to_split:
            units.remove(unit)
            units += [(float(costs[half].sum()), half) for half in (unit[1][::2], unit[1][1::2])]
