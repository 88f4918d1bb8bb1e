"""The order in which training visits the prompts."""

from typing import Any

import numpy as np

from hybridrl.data.errors import DataError


class PromptSampler:
    """Endless batches of dataset positions. Rows that do not fill an epoch's last batch sit that epoch out."""

    def __init__(self, size: int, batch_size: int, *, shuffle: bool, seed: int, dropped: int = 0) -> None:
        if size < batch_size:
            filtered = f" ({dropped} more were dropped as too long)" if dropped else ""
            remedy = "raise data.max_prompt_length" if dropped else "use more rows"
            raise DataError(
                f"There are {size} training prompts{filtered}, fewer than one batch of {batch_size}. "
                f"Lower data.train_batch_size, or {remedy}."
            )
        self.steps_per_epoch = size // batch_size
        self._size, self._batch_size, self._shuffle, self._seed = size, batch_size, shuffle, seed
        self._seek(0, 0)

    def _seek(self, epoch: int, position: int) -> None:
        self._epoch, self._position = epoch, position
        self._order = np.arange(self._size)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(self._order)

    def next_batch(self) -> tuple[int, list[int]]:
        """The epoch, from 0, and the positions of the next batch."""
        if self._position + self._batch_size > self._size:
            self._seek(self._epoch + 1, 0)
        start = self._position
        self._position += self._batch_size
        return self._epoch, self._order[start : self._position].tolist()

    def observe(self, positions: list[int], scores: list[list[float]]) -> None:
        """Hear the scores of each drawn prompt's episodes, perhaps a few batches late. Only a curriculum cares."""

    def _ordering(self) -> dict[str, Any]:
        return {"size": self._size, "shuffle": self._shuffle, "seed": self._seed if self._shuffle else None}

    def state_dict(self) -> dict[str, Any]:
        # The position counts rows, not batches, so a run can resume with another batch size.
        return {"epoch": self._epoch, "position": self._position, **self._ordering()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes = [f"{key} was {state[key]} and is {now}" for key, now in self._ordering().items() if state[key] != now]
        if changes:
            raise DataError(
                f"The order of the training prompts cannot be resumed: its {', '.join(changes)}. "
                "Use the saved run's data settings and seed, or start a new run."
            )
        self._seek(state["epoch"], state["position"])
