"""Convolutions and recurrences over a packed prefix tree: a branch starts from the state where it forks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hybridrl.engine.device import to_device
from hybridrl.engine.kernels import cpu_recurrence
from hybridrl.engine.packing import Stream
from hybridrl.engine.tree.sequences import Copies, run_bounds

# From the inputs as `(sequences, time, heads, ...)`, `per_head`, and the states before: the outputs and states after.
Rule = Callable[[Sequence[torch.Tensor], Any, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]


class Convolution(NamedTuple):
    """A causal one, of each channel by itself."""

    weight: torch.Tensor  # `(channels, width)`.
    bias: torch.Tensor | None
    activation: str | None
    own: Callable[..., torch.Tensor]  # The model's function, which takes causal-conv1d's kernel where it can.


class Scan(NamedTuple):
    """A gated linear recurrence. Zeros in all its inputs leave the state as it is."""

    # Queries, keys and values as `(tokens, heads, size)`, the log of the decay, and the rate of writing.
    inputs: tuple[torch.Tensor, ...]
    delta: bool  # The delta rule, with queries and keys of length 1. Otherwise Mamba-2's, which only adds.
    # The model's own functions, which take flash-linear-attention's and mamba-ssm's kernels where they can.
    chunked: Rule
    step: Rule
    per_head: torch.Tensor | None = None

    def in_c(self, bounds: np.ndarray, parents: np.ndarray, states: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v, decay, rate = self.inputs
        if self.delta:
            q, k = (F.rms_norm(x.float(), x.shape[-1:], eps=1e-6 / x.shape[-1]) for x in (q, k))
            q, k = q / q.shape[-1], k * k.shape[-1] ** -0.5
        inputs = *with_all_heads((q, k, v)), decay.float().exp(), rate
        out, states = cpu_recurrence.scan(inputs, self.delta, bounds, parents, states)
        return out.to(v.dtype), states

    def advance(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token is the next of another sequence. `states` may be overwritten."""
        if cpu_recurrence.serves(*self.inputs[1:3]):
            return self.in_c(np.arange(len(states) + 1), np.arange(len(states)), states)
        out, states = self.step([x[:, None] for x in self.inputs], self.per_head, states)
        return out[:, 0], states


def with_all_heads(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Queries and keys may each serve several of the values' heads."""
    heads = inputs[2].shape[1]
    return [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in inputs]


class _Batch(NamedTuple):
    """Segments that are as deep in the tree, and about as long."""

    segments: np.ndarray
    tokens: np.ndarray  # `(segments, time)`, padded with the stream's length.


class TreeRecurrence:
    """With `keeps_states`, each call appends to `states` what each of the stream's sequences would go on from."""

    def __init__(self, stream: Stream, keeps_states: bool = False) -> None:
        self._stream, self._keeps_states, self._count = stream, keeps_states, len(stream.tokens)
        self.states: list[torch.Tensor] = []
        self._last = np.array([path[-1] for path in stream.paths])
        # A segment has no fork inside it, and no sequence's end.
        forks = np.flatnonzero(np.diff(stream.ends)) + 1
        self._bounds = np.unique(np.concatenate([[0], forks, self._last + 1]))
        self._segment_of = np.repeat(np.arange(len(self._bounds) - 1), np.diff(self._bounds))
        # Each token's parent. The entry after the last stands for none, and is its own.
        self._before = np.full(self._count + 1, self._count)
        for path in stream.paths:
            self._before[path[1:]] = path[:-1]
        self._parents = np.append(self._segment_of, -1)[self._before[self._bounds[:-1]]]
        self._contexts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _ending_at(self, tokens: np.ndarray, count: int) -> np.ndarray:
        columns = [tokens]
        while len(columns) < count:
            columns.insert(0, self._before[columns[0]])
        return np.stack(columns, 1)

    def convolve(self, x: torch.Tensor, conv: Convolution) -> torch.Tensor:
        """`x` is `(tokens, channels)`. Each run of the stream is put behind copies of the tokens that it follows."""
        reach, x = conv.weight.shape[1] - 1, F.pad(x, (0, 0, 0, 1))
        if reach not in self._contexts:
            bounds = run_bounds(self._stream.positions)
            copies = self._ending_at(self._before[bounds[:-1]], reach)
            spread = np.insert(np.arange(self._count), bounds[:-1].repeat(reach), copies.flatten())
            own = np.arange(self._count) + reach * np.repeat(np.arange(1, len(bounds)), np.diff(bounds))
            self._contexts[reach] = to_device(spread, x.device), to_device(own, x.device)
        if self._keeps_states:
            self.states.append(x[to_device(self._ending_at(self._last, reach), x.device)])
        index, places = self._contexts[reach]
        convolved = conv.own(Copies.apply(x, index).T[None], conv.weight, conv.bias, activation=conv.activation)
        return convolved[0].T.index_select(0, places)

    def scan(self, scan: Scan) -> torch.Tensor:
        if cpu_recurrence.serves(*scan.inputs[1:3]):
            out, states = scan.in_c(self._bounds, self._parents)
        else:
            out, states = self._level_by_level(scan)
        if self._keeps_states:
            self.states.append(torch.stack([states[i] for i in self._segment_of[self._last]]))
        return out

    @cached_property
    def _batches(self) -> list[_Batch]:
        lengths, depths = np.diff(self._bounds), np.zeros(len(self._parents) + 1, np.int64)
        for segment, parent in enumerate(self._parents):
            depths[segment] = depths[parent] + 1
        sizes = np.ceil(np.log2(np.maximum(lengths, 64))).astype(np.int64)  # The kernels' chunks are that long.
        kinds, batches = depths[:-1] * 64 + sizes, []
        for kind in np.unique(kinds):
            segments = np.flatnonzero(kinds == kind)
            steps = np.arange(lengths[segments].max())
            tokens = np.where(steps < lengths[segments, None], self._bounds[segments, None] + steps, self._count)
            batches.append(_Batch(segments, tokens))
        return batches

    def _level_by_level(self, scan: Scan) -> tuple[torch.Tensor, Any]:
        batches, device = self._batches, scan.inputs[0].device
        tokens = np.concatenate([batch.tokens.flatten() for batch in batches])
        index, sizes = to_device(tokens, device), [batch.tokens.size for batch in batches]
        inputs = [torch.cat([x, torch.zeros_like(x[:1])]).index_select(0, index).split(sizes) for x in scan.inputs]
        states: dict[int, torch.Tensor] = {}
        outputs = []
        for batch, *own in zip(batches, *inputs, strict=True):
            parents = self._parents[batch.segments]
            before = None if parents[0] < 0 else torch.stack([states[parent] for parent in parents])
            out, after = scan.chunked([x.unflatten(0, batch.tokens.shape) for x in own], scan.per_head, before)
            states.update(zip(batch.segments, after.unbind(), strict=True))
            outputs.append(out.flatten(0, 1))
        return torch.cat(outputs).index_select(0, to_device(np.argsort(tokens)[: self._count], device)), states
