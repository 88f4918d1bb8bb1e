"""The softmax of a block of logits and its gradient, in one Triton kernel each. No float32 copy of them is made."""

from collections.abc import Collection

import torch
import triton
import triton.language as tl

from hybridrl.engine.logprobs import Picks, Softmax, Summary

_STRETCH = 2048


@triton.jit
def _summarise(products, results, width, slope, STRETCH: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    tops = tl.full([STRETCH], -1e30, tl.float32)
    for start in range(0, width, STRETCH):
        at = start + tl.arange(0, STRETCH)
        tops = tl.maximum(tops, tl.load(products + row * width + at, at < width, float("-inf")).to(tl.float32))
    top = tl.max(tops, 0)
    sums, moments, squares = tl.zeros_like(tops), tl.zeros_like(tops), tl.zeros_like(tops)
    for start in range(0, width, STRETCH):
        at = start + tl.arange(0, STRETCH)
        shifted = (tl.load(products + row * width + at, at < width, 0.0).to(tl.float32) - top) * slope
        weights = tl.where(at < width, tl.exp(shifted), 0.0)
        sums += weights
        moments += weights * shifted
        squares += weights * weights
    total = tl.sum(sums, 0)
    tl.store(results + 3 * row, top * slope + tl.log(total))
    tl.store(results + 3 * row + 1, tl.log(total) - tl.sum(moments, 0) / total)
    tl.store(results + 3 * row + 2, tl.sum(squares, 0) / (total * total))


@triton.jit
def _differentiate(products, terms, width, slope, STRETCH: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    log_p = tl.load(products + row * width + at, at < width, 0.0).to(tl.float32) * slope - tl.load(terms + 3 * row)
    gradient = tl.exp(log_p) * (tl.load(terms + 3 * row + 1) + tl.load(terms + 3 * row + 2) * log_p)
    tl.store(products + row * width + at, gradient, at < width)


class TritonSoftmax(Softmax):
    """For a model without a soft cap. It keeps the products as they are, and turns them into their gradient."""

    def prepare(self, products: torch.Tensor) -> torch.Tensor:
        return products

    def summarise(self, products: torch.Tensor, picks: Picks, outputs: Collection[str]) -> Summary:
        results = products.new_empty(len(products), 3, dtype=torch.float32)
        _summarise[len(products),](products, results, products.shape[1], self.slope, _STRETCH)
        mass, entropy, squares = results.T
        return Summary(products, mass, self._picked(products, mass, picks), entropy, squares)

    def differentiate(
        self, kept: torch.Tensor, mass: torch.Tensor, factor: torch.Tensor, pull: torch.Tensor | None, picks: Picks
    ) -> torch.Tensor:
        terms = torch.stack([mass, factor, torch.zeros_like(factor) if pull is None else pull], 1)
        # A likely target's two terms nearly cancel, so they are added before they are rounded.
        log_p, own = self._picked(kept, mass, picks), terms[picks.rows]
        at_targets = log_p.exp() * (own[:, 1] + own[:, 2] * log_p) + picks.gradients
        rows, width = kept.shape
        _differentiate[rows, triton.cdiv(width, _STRETCH)](kept, terms, width, self.slope, _STRETCH)
        kept.view(-1).index_copy_(0, picks.cells, at_targets.to(kept.dtype))
        return kept

    def _picked(self, products: torch.Tensor, mass: torch.Tensor, picks: Picks) -> torch.Tensor:
        return products.take(picks.cells).float() * self.slope - mass[picks.rows]
