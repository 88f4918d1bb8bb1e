"""Giving a sharded model its weights, each rank only its own rows of them."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def allocate(module: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, but what has values keeps them, and what is tied stays so."""
    for parameter in module.parameters():
        if parameter.is_meta:
            empty = torch.empty_like(parameter, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    module.to(device)


@torch.no_grad()
def fill(weight: torch.Tensor, read: Callable[[slice], torch.Tensor]) -> None:
    """`read` gives a range of the whole weight's first dimension."""
    if not isinstance(weight, DTensor):
        weight.copy_(read(slice(None)))
    elif count := len(own := weight.to_local()):
        mesh = weight.device_mesh
        start = mesh.get_local_rank(mesh.ndim - 1) * -(-len(weight) // mesh.size(mesh.ndim - 1))
        own.copy_(read(slice(start, start + count)))
