"""How much a worker has had to compute, and how fast its device can."""

import functools
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from hybridrl.engine.packing import pack

# The makers' dense bfloat16 figures, in TFLOP/s. The first that is part of a device's name counts.
_PEAKS = {
    "B200": 2250,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
}


class Work(NamedTuple):
    """A prefix that sequences share counts once."""

    tokens: int = 0
    scored: int = 0  # Those that go through the output layer.
    attended: int = 0  # Pairs of a token and one that it reads.

    def plus(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(self, other, strict=True)))


def count_work(sequences: Iterable[np.ndarray], scored: int) -> Work:
    positions = pack(list(sequences)).positions
    return Work(len(positions), scored, int((positions + 1).sum()))


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        if peak := next((peak for part, peak in _PEAKS.items() if part in name), None):
            return peak * 1e12
    size, fastest = 768 if device.type == "cpu" else 8192, np.inf
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest
