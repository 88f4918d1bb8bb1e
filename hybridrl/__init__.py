"""HybridRL: reinforcement learning for language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridrl.api import Result, dpo, rm, sft, train
    from hybridrl.protocol import DataProto
    from hybridrl.trainer.callbacks import Event

__version__ = "0.1.0"
__all__ = ["DataProto", "Event", "Result", "dpo", "rm", "sft", "train"]
_HOMES = {"DataProto": "protocol", "Event": "trainer.callbacks"}


def __getattr__(name: str) -> Any:
    # Lazy, so that reward processes and `import hybridrl` do not pay for torch.
    if name in __all__:
        return getattr(importlib.import_module(f"hybridrl.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
