"""The operations of decoding: in plain PyTorch, and faster in C for CPUs and in Triton for GPUs."""

import logging
from functools import cache

import torch

from hybridrl.rollout.native.kernels.cpu import CKernels
from hybridrl.rollout.native.kernels.plain import Kernels

logger = logging.getLogger(__name__)


@cache
def available_kernels(device: str, dtype: torch.dtype) -> tuple[Kernels, ...]:
    """The fastest first."""
    try:
        if device == "cuda":
            from hybridrl.rollout.native.kernels.gpu import TritonKernels

            return TritonKernels(), Kernels()
        if device == "cpu":
            return CKernels(dtype), Kernels()
    except (ImportError, OSError) as error:
        logger.warning("The native rollout is slower without its own kernels: %s", error)
    return (Kernels(),)
