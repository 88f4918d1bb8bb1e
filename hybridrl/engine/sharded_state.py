"""The training state of a model under FSDP2, on `torch.distributed.checkpoint`."""

from collections.abc import Callable

import torch


def save(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, path: str, background: bool) -> Callable[[], None]:
    raise NotImplementedError


def load(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, path: str) -> None:
    raise NotImplementedError
