"""Building the optimizer that the config names."""

import importlib
import inspect
from collections.abc import Collection, Iterable
from typing import Any

import torch

from hybridrl.config.sections.model import OptimConfig
from hybridrl.engine import updates
from hybridrl.errors import ConfigError, did_you_mean


def build_optimizer(
    parameters: Iterable[torch.Tensor], config: OptimConfig, matrices: Collection[torch.Tensor] | None = None
) -> torch.optim.Optimizer:
    """`matrices` are the weights that Muon takes, where the caller holds them whole or as DTensors."""
    parameters = list(parameters)
    try:
        classes = {name.lower(): value for name, value in vars(importlib.import_module(config.optimizer_impl)).items()}
    except ImportError as error:
        raise ConfigError(f"optim.optimizer_impl: cannot import {config.optimizer_impl} ({error}).") from None
    cls = classes.get(config.optimizer.lower())
    if not isinstance(cls, type):
        hint = did_you_mean(config.optimizer.lower(), classes)
        raise ConfigError(f"optim.optimizer: {config.optimizer_impl} has no {config.optimizer!r}.{hint}")
    offered: dict[str, Any] = {"weight_decay": config.weight_decay, "betas": tuple(config.betas)}
    rounds = any(weight.dtype == torch.bfloat16 for weight in parameters)
    if cls is torch.optim.Muon and matrices is not None:
        cls, offered["matrices"] = updates.Muon, matrices
    elif rounds and cls is torch.optim.AdamW:
        cls = updates.AdamW
    elif rounds and config.optimizer_impl == "torch.optim":
        raise ConfigError(f"model_dtype=bf16 needs optim.optimizer=AdamW or Muon: {cls.__name__} would lose updates.")
    if cls in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in config.override_optimizer_config:
        offered["fused"] = True
    accepted = inspect.signature(cls).parameters
    arguments = {key: value for key, value in offered.items() if key in accepted} | config.override_optimizer_config
    try:
        return cls(parameters, lr=config.lr, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"optim: {cls.__name__} refuses its arguments {config.override_optimizer_config}: {error}"
        ) from None
