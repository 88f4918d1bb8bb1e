"""Mixed precision for one rank on CPU, where FSDP's copies of weights and gradients would take a fifth of an update."""

from typing import Any

import torch
from torch import nn


def compute_in(dtype: torch.dtype, root: nn.Module) -> None:
    """`root` has its weights in `dtype` while its forward pass runs, so no layer of it may be recomputed later."""
    forward = root.forward

    def with_casts(*args: Any, **kwargs: Any) -> Any:
        casts = {master: master.to(dtype) for master in root.parameters() if master.is_floating_point()}
        places: list[tuple[dict[str, Any], str, Any]] = [
            (module._parameters, name, master)
            for module in root.modules()
            for name, master in module._parameters.items()
            if master in casts
        ]
        try:
            for place, name, master in places:
                place[name] = casts[master]
            return forward(*args, **kwargs)
        finally:
            for place, name, master in places:
                place[name] = master

    root.forward = with_casts
