"""The contract of a generation back end."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch


@dataclass(frozen=True)
class SamplingParams:
    """All that decides the distribution. Nothing is taken from a model's `generation_config.json`."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1
    top_p: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class GenerationRequest:
    prompt_ids: Sequence[int]
    params: SamplingParams
    seed: int = 0
    request_id: str = ""
    with_routing: bool = False  # Also return the experts that each token went to.


@dataclass
class GenerationResult:
    """The token that ends a response is part of it. Log-probs come after temperature and before top-k and top-p."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # Of the weights that drew each token.
    finish_reason: Literal["stop", "length", "abort"] | None = None
    # As a row of the `routed_experts` column: for the prompt, and every drawn token but the last.
    routed_experts: np.ndarray | None = None


class Rollout(ABC):
    """A server. `generate` may be awaited many times at once, and the other methods called from any thread."""

    dtype: torch.dtype
    weight_dtypes: dict[str, torch.dtype]  # Some models keep a few tensors, such as routers, in another type.
    version: int | None  # None while it has no whole set of weights.

    @abstractmethod
    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationResult]:
        """Requests that are submitted together and have the same prompt compute it once."""

    @abstractmethod
    def abort(self, request_ids: Collection[str] | None = None) -> None:
        """End these requests, or all, with the tokens that they have so far."""

    @abstractmethod
    def pause(self) -> None:
        """Draw no more tokens until `resume`. Requests are still accepted."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def sleep(self, keep_weights: bool = True) -> None:
        """Give the device's memory back. Without `keep_weights`, only `load_weights` makes it usable again."""

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]], version: int) -> None:
        """Wake, take tensors under their Hugging Face names, and drop all that was cached under the old ones."""

    @abstractmethod
    def checksums(self) -> dict[str, int]:
        """`weight_checksum` of each tensor as it is held now."""


def weight_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Changes with any one bit, and with the order of rows. A tensor, so that a device need not be waited for."""
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    bits = torch.atleast_2d(tensor.contiguous().view(integer)).flatten(0, -2)
    rows = bits.sum(dim=1, dtype=integer).long()  # It wraps around, and so is exact in any order.
    return (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
