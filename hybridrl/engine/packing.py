"""Sequences as a prefix tree laid out in one stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hybridrl.engine.base import CANDIDATES, ROUTING
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import occupied


@dataclass(frozen=True)
class Placed:
    """An image in a row."""

    data: bytes
    number: int  # From 1, and the same for equal images.
    places: np.ndarray  # The tokens that its features replace.


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray  # The prompt, then the response.
    prompt_length: int
    scored: np.ndarray  # The positions in the response that need an output.
    routes: np.ndarray | None = None  # The experts to replay at its first tokens.
    images: tuple[Placed, ...] = ()
    bond: int | None = None  # Rows with the same go in one micro-batch, since the loss reads them together.
    candidates: np.ndarray | None = None  # For each scored position, further tokens whose log-probs are wanted.
    topk: int = 1

    @property
    def inputs(self) -> np.ndarray:
        """The model need not read past the token that predicts the last scored one."""
        return self.tokens[: self.prompt_length + (self.scored[-1] if len(self.scored) else 0)]

    @cached_property
    def keys(self) -> np.ndarray:
        """The inputs, with their image and a hash of their routes in the upper half: only what is alike is shared."""
        keys = self.inputs.astype(np.int64)
        for image in self.images:
            keys[image.places] |= image.number << 32
        if self.routes is None or not self.routes.size:
            return keys
        routes = self.routes[: len(self.inputs)]
        codes = (routes.astype(np.int64) + 2 + (np.arange(routes.shape[1])[:, None] << 16)).view(np.uint64)
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            codes *= np.uint64(factor)
            codes ^= codes >> np.uint64(29)
        keys[: len(routes)] ^= (codes.sum(axis=(1, 2)) >> np.uint64(33)).view(np.int64) << 32  # In any order.
        return keys


def read_rows(batch: DataProto) -> list[Row]:
    prompts, responses = batch["prompts"].numpy(), batch["responses"].numpy()
    present, width = batch["attention_mask"].numpy() != 0, prompts.shape[1]
    if present.shape[1] != width + responses.shape[1]:
        raise ValueError("attention_mask must be as wide as prompts and responses together.")
    starts, lengths = occupied(present)
    ends = starts + lengths
    if (bad := (present.sum(axis=1) != lengths) | (starts >= width) | (ends < width)).any():
        raise ValueError(f"Row {bad.argmax()} needs a prompt padded on the left and a response padded on the right.")
    scored = present[:, width:] & (batch["response_mask"].numpy() != 0 if "response_mask" in batch else True)
    routes = batch[ROUTING] if ROUTING in batch else [None] * len(starts)
    if any(each is not None and np.ndim(each) != 3 for each in routes):
        raise ValueError(f"Each row of {ROUTING} must be an array of shape (tokens, layers, experts per token).")
    candidates = batch[CANDIDATES] if CANDIDATES in batch else None  # noqa: SIM401
    bonds = batch["bond"].tolist() if "bond" in batch else [None] * len(starts)
    return [
        Row(
            np.concatenate([prompts[i, start:], responses[i, : end - width]]),
            width - start,
            scored[i].nonzero()[0],
            routes[i],
            bond=bonds[i],
            candidates=None if candidates is None else np.asarray(candidates[i], np.int64)[scored[i].nonzero()[0]],
            topk=batch.meta_info.get("topk", 1),
        )
        for i, (start, end) in enumerate(zip(starts, ends, strict=True))
    ]


@dataclass(frozen=True)
class Stream:
    """A prefix tree in depth-first order: token j is an ancestor of token i, or i itself, if `j <= i < ends[j]`."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]  # For each sequence, where its tokens lie in the stream.


def pack(sequences: Sequence[np.ndarray], share: bool = True) -> Stream:
    order, shared = tree_order(sequences, share)
    size = sum(map(len, sequences)) - sum(shared)
    tokens, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    path, filled = np.empty(0, np.int64), 0
    paths = [path] * len(sequences)
    for i, common in zip(order, shared, strict=True):
        length = len(sequences[i])
        own = np.arange(filled, filled + length - common)
        tokens[own], positions[own] = sequences[i][common:], np.arange(common, length)
        filled += len(own)
        paths[i] = path = np.concatenate([path[:common], own])
        ends[path] = filled
    return Stream(tokens, positions, ends, paths)


def pack_rows(rows: Sequence[Row], share: bool) -> Stream:
    stream = pack([row.keys if share else row.inputs for row in rows], share)
    return replace(stream, tokens=stream.tokens & 0xFFFFFFFF)


def stream_length(rows: Sequence[Row], share: bool) -> int:
    sequences = [row.keys if share else row.inputs for row in rows]
    return sum(map(len, sequences)) - sum(tree_order(sequences, share)[1])


def tree_order(sequences: Sequence[np.ndarray], share: bool) -> tuple[list[int], list[int]]:
    """Sorted, a sequence shares its longest prefix with the one before it. Returns that order and those lengths."""
    if not share:
        return list(range(len(sequences))), [0] * len(sequences)
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    shared = [0] * len(order)
    for k in range(1, len(order)):
        a, b = sequences[order[k - 1]], sequences[order[k]]
        overlap = min(len(a), len(b))
        differ = np.flatnonzero(a[:overlap] != b[:overlap])
        shared[k] = int(differ[0]) if len(differ) else overlap
    return order, shared
