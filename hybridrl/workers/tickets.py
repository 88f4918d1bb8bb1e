"""A generation that the driver follows while it goes on."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch

_PATIENCE = 0.5  # Seconds. The driver hears from all replicas together, so none may keep it waiting for long.


class Ticket:
    def __init__(
        self, seeds: Sequence[int], rows: Sequence[Awaitable[Any]], abort: Callable[[], Awaitable[Any]]
    ) -> None:
        self._seeds, self._abort = seeds, abort
        self.rows = [asyncio.ensure_future(row) for row in rows]
        self._order: list[int] = []
        self._told, self._aborted = 0, False
        self._ended = asyncio.Event()
        for number, row in enumerate(self.rows):
            row.add_done_callback(lambda row, number=number: self._note(number))  # type: ignore[misc]

    def _note(self, number: int) -> None:
        row = self.rows[number]
        if not (self._aborted or row.cancelled() or row.exception()):
            self._order.append(number)
        if len(self._order) == len(self.rows):
            self._ended.set()

    async def news(self, hurry: bool) -> list[tuple[int, Any]]:
        """The seed and result of each row that has finished since the last call."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), _PATIENCE / (10 if hurry else 1))
        new, self._told = self._order[self._told :], len(self._order)
        return [(self._seeds[number], self.rows[number].result()) for number in new]

    async def abort(self) -> None:
        self._aborted = True
        await self._abort()

    def ranks(self) -> torch.Tensor:
        """For each row, the share of the rows that had finished with it; infinite if it was aborted."""
        ranks = torch.full([len(self.rows)], math.inf)
        ranks[self._order] = torch.arange(1, len(self._order) + 1) / max(1, len(self.rows))
        return ranks
