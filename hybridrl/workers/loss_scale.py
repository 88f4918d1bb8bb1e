"""Training in float16, whose small gradients would round to zero if the loss were not scaled up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hybridrl.engine import Engine

_LARGEST, _GROWS_AFTER = 2.0**16, 200


@dataclass
class LossScale:
    value: float = _LARGEST
    clean_updates: int = 0

    def step(self, engine: Engine, lr: float, again: Callable[[], object]) -> float:
        """After an overflow, `again` makes the passes anew at a lower scale, so that no update is lost to one."""
        while not math.isfinite(norm := engine.optimizer_step(lr)) and engine.loss_scale > 1:
            engine.loss_scale = max(1.0, engine.loss_scale / 4)
            again()
        if math.isfinite(norm):  # Otherwise the scale was not the cause.
            self.clean_updates = (self.clean_updates + 1) * (engine.loss_scale == self.value)
            self.value = engine.loss_scale
            if self.clean_updates == _GROWS_AFTER:
                self.value, self.clean_updates = min(2 * self.value, _LARGEST), 0
        return norm
