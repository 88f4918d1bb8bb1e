"""Small modules that learn beside a model, such as a head on its hidden states. Every rank holds them whole."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hybridrl.config.sections.model import OptimConfig
from hybridrl.engine import LossFn
from hybridrl.engine.megatron.support import without_tuning
from hybridrl.engine.optimizer import build_optimizer


class Modules:
    def __init__(self, device: torch.device) -> None:
        self.modules, self._device = nn.ModuleDict(), device
        self._optimizers: dict[str, tuple[torch.optim.Optimizer, OptimConfig, float]] = {}

    def add(self, name: str, make: Callable[[], nn.Module], seed: int, optim: OptimConfig, lr: float | None) -> None:
        """It has the model's kind of optimizer and its schedule."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.modules[name] = make().to(self._device).eval()  # Dropout would differ between layouts.
        own = replace(without_tuning(optim), lr=optim.lr if lr is None else lr)
        self._optimizers[name] = build_optimizer(module.parameters(), own, []), own, optim.lr

    def given_to(self, loss: LossFn) -> LossFn:
        return _WithModules(loss, dict(self.modules)) if self.modules else loss

    @torch.no_grad()
    def step(self, lr: float, reports: bool, loss_scale: float) -> dict[str, float]:
        """Ranks that share their rows have the same gradient, so only the one that `reports` adds it."""
        metrics = {}
        for name, (optimizer, optim, peak) in self._optimizers.items():
            weights = [weight for weight in self.modules[name].parameters() if weight.requires_grad]
            for weight in weights:
                weight.grad = weight.grad if reports and weight.grad is not None else torch.zeros_like(weight)
                dist.all_reduce(weight.grad.div_(loss_scale))
            norm = metrics[f"{name}/grad_norm"] = float(nn.utils.clip_grad_norm_(weights, optim.clip_grad))
            for group in optimizer.param_groups:
                group["lr"] = optim.lr * (lr / peak if peak else 1)
            if math.isfinite(norm):
                optimizer.step()
        return metrics

    def zero_grad(self) -> None:
        self.modules.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "weights": dict(self.modules[name].state_dict()),
                "optimizer": [[number, state] for number, state in optimizer.state_dict()["state"].items()],
            }
            for name, (optimizer, _, _) in self._optimizers.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """One that the saved run lacked starts afresh."""
        for name in state.keys() & self._optimizers.keys():
            optimizer = self._optimizers[name][0]
            self.modules[name].load_state_dict(state[name]["weights"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state[name]["optimizer"])})


class _WithModules:
    def __init__(self, loss: LossFn, modules: dict[str, nn.Module]) -> None:
        self._loss, self._modules, self.outputs, self.columns = loss, modules, loss.outputs, loss.columns

    def __call__(self, outputs: dict[str, Any], batch: Any, info: dict[str, Any]) -> Any:
        given: dict[str, Any] = {**outputs, "modules": self._modules}
        return self._loss(given, batch, info)
