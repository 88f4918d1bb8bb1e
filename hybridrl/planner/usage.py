"""Bytes on one device, by kind."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Usage:
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    kv_cache: float = 0
    buckets: float = 0  # Weights and gradients on their way: gathered, being reduced, or being sent.

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(self.parts, other.parts, strict=True)))

    @property
    def parts(self) -> tuple[float, ...]:
        return tuple(vars(self).values())

    @property
    def total(self) -> float:
        return sum(self.parts)


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", GIB), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1024:.1f} KiB"
