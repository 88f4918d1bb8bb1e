"""A moving average of the weights that learn, which can stand in for them. No second model is needed to run it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from hybridrl.engine.device import local


class Average:
    """Each rank holds its own shards on the host, in float32: a small share of a step would vanish in bfloat16."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        learning = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
        self.weights = {name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in learning}

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Looked up each time, since offloading replaces the weights."""
        return [(local(own), local(self._model.get_parameter(name).detach())) for name, own in self.weights.items()]

    @torch.no_grad()
    def move(self, share: float) -> None:
        for average, weight in self._pairs():
            average.lerp_(weight.to("cpu", torch.float32), share)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        saved = [weight.to("cpu", copy=True) for _, weight in self._pairs()]
        for average, weight in self._pairs():
            weight.copy_(average)
        try:
            yield
        finally:
            for (_, weight), own in zip(self._pairs(), saved, strict=True):
                weight.copy_(own)
