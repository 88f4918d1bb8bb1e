"""Mixed precision for one rank on CPU, where FSDP's copies of weights and gradients would take a fifth of an update."""

from typing import Any

import torch
from torch import nn


def compute_in(dtype: torch.dtype, root: nn.Module, blocks: list[nn.Module]) -> None:
    """As under FSDP, each of `blocks`, and then `root`, has its weights in `dtype` while it runs."""
    taken: set[nn.Module] = set()
    for block in (*blocks, root):
        own = [module for module in block.modules() if module not in taken]
        taken.update(own)
        casts = _Casts(own, dtype)
        block.register_forward_pre_hook(casts.put_in)
        block.register_forward_hook(casts.take_out, always_call=True)


class _Casts:
    def __init__(self, modules: list[nn.Module], dtype: torch.dtype) -> None:
        self._modules, self._dtype = modules, dtype
        self._masters: list[tuple[dict[str, Any], str, torch.Tensor]] = []

    def put_in(self, *_: Any) -> None:
        self._masters = [
            (module._parameters, name, master)
            for module in self._modules
            for name, master in module._parameters.items()
            if master is not None and master.is_floating_point()
        ]
        casts = {master: master.to(self._dtype) for master in dict.fromkeys(each for *_, each in self._masters)}
        for place, name, master in self._masters:
            place[name] = casts[master]

    def take_out(self, *_: Any) -> None:
        for place, name, master in self._masters:
            place[name] = master
