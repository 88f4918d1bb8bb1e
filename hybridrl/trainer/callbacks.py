"""What a callback is told."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hybridrl.runtime.metrics import Metrics


class Event(NamedTuple):
    """A callback that returns True stops the run after this step, which is then saved."""

    kind: Literal["step", "validation", "save"]
    step: int
    metrics: Metrics  # Of the step or the validation.
    checkpoint: Path | None  # The folder of a save. With `async_save`, it may still be being written.
    trainer: Any


Callback = Callable[[Event], Any]
