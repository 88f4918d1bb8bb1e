"""Mixed precision for one rank on CPU, where FSDP's copies of weights and gradients would take a fifth of an update."""

from typing import Any

import torch
from torch import nn

from hybridrl.engine.hf.parts import standing_in


def compute_in(dtype: torch.dtype, root: nn.Module) -> None:
    """`root` has its weights in `dtype` while its forward pass runs, so no layer of it may be recomputed later."""
    forward = root.forward
    places = [
        (module, name)
        for module in root.modules()
        for name, master in module.named_parameters(recurse=False, remove_duplicate=False)
        if master.is_floating_point()
    ]

    def with_casts(*args: Any, **kwargs: Any) -> Any:
        masters = {place: getattr(*place) for place in places}
        casts = {master: master.to(dtype) for master in dict.fromkeys(masters.values())}  # Tied weights stay tied.
        with standing_in({place: casts[master] for place, master in masters.items()}):
            return forward(*args, **kwargs)

    root.forward = with_casts
