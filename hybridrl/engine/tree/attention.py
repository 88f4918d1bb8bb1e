"""Attention over a packed prefix tree."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from hybridrl.engine.device import to_device
from hybridrl.engine.kernels import cpu_attention
from hybridrl.engine.packing import Stream
from hybridrl.engine.tree.sequences import Copies, Sequences, has_few_copies

# The kernel always takes fewer key heads than query heads. PyTorch 2.11 passes them on, and later versions ask first.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class LayerSpec(NamedTuple):
    layer: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    chunk: int | None = None  # A token sees only those whose position has the same quotient by this.
    sinks: torch.Tensor | None = None  # For each head, the score of a further key, whose value is 0.
    selected: torch.Tensor | None = None  # For each token, the positions that an indexer lets it see, and then -1.


class Images(NamedTuple):
    """Where the tokens of an image see one another in both directions."""

    horizons: np.ndarray  # For each token of the stream, the last that it sees.
    in_full: bool  # Whether layers without a window do so.
    in_windows: bool


# A FlashAttention package's function, from `Sequences.arguments`.
Flash = Callable[[tuple[Any, ...], LayerSpec], torch.Tensor]


class Attend(Protocol):
    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec) -> torch.Tensor:
        """All three, and the result, are `(tokens, heads, size)`; `k` and `v` may have fewer heads."""


def soft_cap(scores: torch.Tensor, cap: float | None) -> torch.Tensor:
    return scores if cap is None else torch.tanh(scores / cap) * cap


def additive_mask(visible: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    hidden = to_device(~visible, like.device)
    return torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)


class _Tiles(NamedTuple):
    query_counts: list[int]
    key_counts: list[int]
    keys: torch.Tensor
    masks: list[torch.Tensor]
    key_positions: np.ndarray


def tile_size(position: int, device_type: str) -> int:
    """Small tiles waste less on masked pairs; large ones copy ancestors less often and launch fewer kernels."""
    return max(96 if device_type == "cpu" else 512, position // 4)


def _flash_serves(q: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether PyTorch's own FlashAttention takes this device, precision and size of head."""
    # Its backward pass takes larger heads on some GPUs only.
    if not (q.is_cuda and q.shape[-1] % 8 == 0 and v.shape[-1] <= q.shape[-1] <= 192):
        return False
    x, cuda = q[None, :1], torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.0, False, False))


def usual_kernel(config: Any, device: torch.device, dtype: torch.dtype) -> str:
    """What `TreeAttention` takes for this model, unless very many short responses share a long prompt."""
    text = config.get_text_config()
    size = vars(text).get("qk_head_dim") or vars(text).get("head_dim")  # Layers may have their own.
    x = torch.empty(1, 1, size or text.hidden_size // text.num_attention_heads, dtype=dtype, device=device)
    if getattr(text, "attn_logit_softcapping", None) is None:
        if cpu_attention.serves(x, x, x):
            return "attention in C"
        if _flash_serves(x, x):
            return "PyTorch's variable-length FlashAttention"
    return "attention in masked tiles"


def _pytorch_flash(arguments: tuple[Any, ...], spec: LayerSpec) -> Any:
    window = -1 if spec.window is None else spec.window - 1, 0
    return varlen_attn(*arguments, scale=spec.scale, window_size=window, **_GROUPED)


class TreeAttention:
    """Each token attends to its ancestors and itself, at a cost that grows linearly with the number of sequences."""

    def __init__(self, stream: Stream, flash: Flash | None = None, images: Images | None = None) -> None:
        self._stream, self._flash, self._images = stream, flash, images
        self._few_copies, self._last_position = has_few_copies(stream.positions), stream.positions.max()
        self._tiles: dict[tuple[int | None, bool], _Tiles] = {}
        self._sequences: dict[bool, Sequences] = {}
        self._chunked: dict[int, tuple[torch.Tensor, TreeAttention]] = {}

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec) -> torch.Tensor:
        if spec.chunk is not None and spec.chunk <= self._last_position:
            return self._in_chunks(q, k, v, spec, spec.chunk)
        horizons, size, has_sinks = self._horizons(spec.window), v.shape[-1], spec.sinks is not None
        plain = spec.softcap is None and spec.selected is None
        if plain and not self._flash and cpu_attention.serves(q, k, v):
            return cpu_attention.attend(q, k, v, self._stream, spec.scale, spec.window, horizons, spec.sinks)
        if has_sinks:
            q, k, v = _with_sink_key(q, k, v, spec)
        flash = self._flash or (_pytorch_flash if plain and self._few_copies and _flash_serves(q, v) else None)
        # A window would move past the sinks' key.
        if flash and horizons is None and spec.selected is None and not (has_sinks and spec.window):
            if has_sinks not in self._sequences:
                self._sequences[has_sinks] = Sequences(self._stream, q.device, has_sinks)
            return flash(self._sequences[has_sinks].arguments(q, k, v), spec)[..., :size]
        return self._in_tiles(q, k, v, spec)[..., :size]

    def _horizons(self, window: int | None) -> np.ndarray | None:
        images = self._images
        return images.horizons if images and (images.in_full if window is None else images.in_windows) else None

    def _in_chunks(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec, chunk: int
    ) -> torch.Tensor:
        """Cut at the chunks' bounds, the tree falls into smaller ones. Sorted by chunk, they are a stream again."""
        if chunk not in self._chunked:
            stream, count = self._stream, len(self._stream.tokens)
            bases = stream.positions // chunk * (count + 1)
            order = np.argsort(bases, kind="stable")
            ends = np.searchsorted(bases[order] + order, (bases + stream.ends)[order])
            pieces = Stream(stream.tokens[order], stream.positions[order] % chunk, ends, [])
            self._chunked[chunk] = to_device(order, q.device), TreeAttention(pieces, self._flash)
        index, attend = self._chunked[chunk]
        attended = attend(q.index_select(0, index), k.index_select(0, index), v.index_select(0, index), spec)
        return torch.empty_like(attended).index_copy(0, index, attended)

    def _in_tiles(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec) -> torch.Tensor:
        """In depth-first order, a tile of the stream can see only itself and the ancestors of its first token."""
        if (kind := (spec.window, spec.sinks is not None)) not in self._tiles:
            self._tiles[kind] = self._cut(*kind, q)
        tiles = self._tiles[kind]
        # Key heads take the batch dimension, so grouped queries need no kernel support and no copy of the keys.
        queries = [t.permute(1, 2, 0, 3) for t in q.unflatten(1, (k.shape[1], -1)).split(tiles.query_counts)]
        keys, values = (
            [t.transpose(0, 1).unsqueeze(1) for t in Copies.apply(x, tiles.keys).split(tiles.key_counts)]
            for x in (k, v)
        )
        masks = tiles.masks if spec.selected is None else self._narrowed(tiles, spec.selected)
        parts = [_attend(*tile, spec) for tile in zip(queries, keys, values, masks, strict=True)]
        return torch.cat([part.permute(2, 0, 1, 3) for part in parts]).flatten(1, 2)

    def _narrowed(self, tiles: _Tiles, selected: torch.Tensor) -> list[torch.Tensor]:
        masks, key_positions = [], to_device(tiles.key_positions, selected.device).split(tiles.key_counts)
        for mask, own, positions in zip(tiles.masks, selected.split(tiles.query_counts), key_positions, strict=True):
            chosen = own.new_zeros(len(own), self._last_position + 2, dtype=torch.bool).scatter_(1, own + 1, True)
            chosen[:, 0] = True  # The sinks' key is at position -1.
            masks.append(mask.masked_fill(~chosen[:, positions + 1], -torch.inf))
        return masks

    def _cut(self, window: int | None, has_sinks: bool, like: torch.Tensor) -> _Tiles:
        positions, ends, horizons = self._stream.positions, self._stream.ends, self._horizons(window)
        query_counts, keys, masks, start = [], [], [], 0
        while start < len(positions):
            size = tile_size(min(positions[start], window or len(positions)), like.device.type)
            own = np.arange(start, min(len(positions), start + size))
            last = own if horizons is None else horizons[own]
            seen = np.concatenate([np.flatnonzero(ends[:start] > start), np.arange(start, last[-1] + 1)])
            if window is not None:
                seen = seen[positions[seen] > positions[own].min() - window]
            visible = (seen <= last[:, None]) & (last[:, None] < ends[seen])
            if window is not None:
                visible &= positions[seen] > positions[own, None] - window
            if has_sinks:
                seen, visible = np.append(seen, len(positions)), np.pad(visible, ((0, 0), (0, 1)), constant_values=True)
            query_counts.append(len(own))
            keys.append(seen)
            masks.append(additive_mask(visible, like))
            start += len(own)
        index = np.concatenate(keys)
        counts = [len(k) for k in keys]
        return _Tiles(query_counts, counts, to_device(index, like.device), masks, np.append(positions, -1)[index])


def _with_sink_key(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spec: LayerSpec) -> tuple[Any, Any, Any]:
    """One more key after the stream's, in a dimension of its own, so that any kernel gives sinks their gradient."""
    assert spec.sinks is not None
    more = 8  # Kernels take heads in multiples of it.
    sinks = F.pad((spec.sinks / spec.scale).to(q.dtype)[:, None], (0, more - 1))
    keys, values = (F.pad(x, (0, more, 0, 0, 0, 1)) for x in (k, v))
    keys[-1, :, -more] = 1
    return torch.cat([q, sinks.expand(len(q), -1, -1)], -1), keys, values


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, spec: LayerSpec) -> torch.Tensor:
    if spec.softcap is not None:
        scores = soft_cap(q.float() @ k.float().mT * spec.scale, spec.softcap) + mask
        return scores.softmax(-1).to(v.dtype) @ v
    k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
    if q.is_cuda and not (torch.is_grad_enabled() and q.requires_grad):
        # With keys shared between heads, PyTorch's kernel for inference may give a tile's last query the first's mask.
        k, v = k.contiguous(), v.contiguous()
    # Not cuDNN, which builds a plan for each new shape, and nearly every tile has one.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
