"""Episodes of several rows. The rows of one share `uid` and `sample`, and `part` gives their order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridrl.algorithms.groups import Groups
from hybridrl.protocol import DataProto


class Episodes:
    def __init__(self, batch: DataProto) -> None:
        self._batch = batch
        self.are_rows = "part" not in batch or not batch["part"].any()
        keys: Any = np.arange(len(batch)) if self.are_rows else list(zip(batch["uid"], batch["sample"], strict=True))
        self._groups = Groups(keys)
        self.numbers = self._groups.ids.numpy()  # Of each row's episode, in order of first appearance.
        self._order = self.numbers if self.are_rows else np.lexsort((np.asarray(batch["part"]), self.numbers))
        self.last_rows = self._order[np.cumsum(np.bincount(self.numbers)) - 1]

    def totals(self, column: str) -> Tensor:
        """For each row, the sum of a per-token column over its whole episode."""
        sums = self._batch.row_sums(column)
        return sums if self.are_rows else self._groups.sum(sums)

    def join(self, name: str) -> Any:
        """A column with one row for each episode, in which its responses follow one another."""
        column = self._batch[name]
        if not (isinstance(column, Tensor) and column.ndim == 2):
            largest = name in ("response_length", "truncated")
            return (self._groups.max(column.long()).to(column.dtype) if largest else column)[self.last_rows]
        apart, together = self._places(column.shape[1])
        return column.new_zeros(together.shape).masked_scatter_(together, column[self._order][apart])

    def split(self, joined: Tensor, width: int) -> Tensor:
        apart, together = self._places(width)
        return joined.new_zeros(apart.shape).masked_scatter_(apart, joined[together])[np.argsort(self._order)]

    def _places(self, width: int) -> tuple[Tensor, Tensor]:
        lengths = self._batch["response_length"]
        totals = self._groups.sum(lengths)[self.last_rows]
        return torch.arange(width) < lengths[self._order, None], torch.arange(int(totals.max())) < totals[:, None]
