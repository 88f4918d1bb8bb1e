"""Whether a faster route computes what a model's plain forward pass does, as far as rounding can tell."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hybridrl.engine.packing import Row

OUTPUTS = "outputs"  # Compared as they are. Every other measure is a gradient, and is compared relative to its size.
Measures = dict[str, torch.Tensor]

# For outputs and for gradients, the gap that is always allowed. Beyond it, so many times the plain route's own noise.
_FLOORS = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.03, 0.1), torch.float16: (0.03, 0.1)}
_MARGIN, _NOISE_TRIALS = 3.0, 2


def probe_rows(vocab_size: int, response: int = 20) -> list[Row]:
    """Two prompts with two responses each: enough to show a leak between siblings, or a wrong position."""
    random = np.random.default_rng(0)
    prompts = [random.integers(vocab_size, size=length) for length in (14, 5)]
    return [
        Row(np.concatenate([prompt, random.integers(vocab_size, size=response)]), len(prompt), np.arange(response))
        for prompt in prompts
        for _ in range(2)
    ]


def failure_of(action: Callable[[], object]) -> str | None:
    try:
        action()
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as error:
        return str(error) or "it lacks an operation"
    except Exception as error:  # Whatever a model does with inputs that it was not written for.
        return f"it fails ({type(error).__name__}: {error})"
    return None


class Tolerance:
    """Made while the model is on its plain route. With a `gather` over ranks, all of them reach the same verdicts."""

    def __init__(
        self,
        plain: Callable[[], Measures],
        model: Any,
        dtype: torch.dtype,
        gather: Callable[[Any], list[Any]] = lambda own: [own],
    ) -> None:
        self._plain, self._gather = plain(), gather
        self._limits = {name: _FLOORS[dtype][name != OUTPUTS] for name in self._plain}
        generator = torch.Generator().manual_seed(0)

        def jitter(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            # By no more than a rounding. Every later rounding then falls differently, as it does on another route.
            steps = torch.empty(embedded.shape).uniform_(-1, 1, generator=generator) * torch.finfo(dtype).eps
            return (embedded * (1 + steps.to(embedded.device))).to(embedded.dtype)

        with model.get_input_embeddings().register_forward_hook(jitter):
            for _ in range(0 if dtype == torch.float32 else _NOISE_TRIALS):
                for name, noise in self._gaps(plain()).items():
                    self._limits[name] = max(self._limits[name], _MARGIN * noise)

    def agreed(self, reason: str | None) -> str | None:
        """The first that any rank has."""
        return next(filter(None, self._gather(reason)), None)

    def disagreement(self, run: Callable[[], Measures]) -> str | None:
        """How a route fails to give the plain measures, if it does."""
        measures: Measures = {}
        if reason := self.agreed(failure_of(lambda: measures.update(run()))):
            return reason
        for name, gap in self._gaps(measures).items():
            if not gap <= self._limits[name]:
                what = "its outputs differ" if name == OUTPUTS else f"its gradient of {name} differs"
                return f"{what} by {gap:.2g}, where rounding explains {self._limits[name]:.2g}"
        return None

    def _gaps(self, measures: Measures) -> dict[str, float]:
        own = [
            [(measures[name] - plain).abs().sum().item(), plain.abs().sum().item(), plain.numel()]
            for name, plain in self._plain.items()
        ]
        errors, sizes, counts = np.sum(self._gather(own), axis=0).T
        is_output = np.array([name == OUTPUTS for name in self._plain])
        # Some gradients are 0 but for rounding, such as that of a bias on keys.
        least = 1e-2 * counts * sizes[~is_output].sum() / max(1, counts[~is_output].sum()) + 1e-30
        return dict(zip(self._plain, (errors / np.where(is_output, counts, sizes + least)).tolist(), strict=True))
