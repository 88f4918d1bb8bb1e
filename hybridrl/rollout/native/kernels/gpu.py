"""The operations in Triton. No launch depends on what a plan holds, only on its shape."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl

from hybridrl.engine.tree.attention import LayerSpec
from hybridrl.rollout.native.kernels.plain import DECODE_TILE, PREFILL_TILE, Kernels, Plan, beside_sinks, by_row

_QUERIES = 64  # For one program.
_PROGRAMS = 1024  # About as many as fill a large GPU.


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


class TritonKernels(Kernels):
    name = "Triton"
    capturable = True

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x, (rows, heads, size) = by_row(x), x.shape
        _rotate[(rows,)](x, x.stride(0), cos, sin, heads, size // 2, _block(heads), _block(size // 2))
        return x

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        _gate[len(x), triton.cdiv(y.shape[1], 1024)](x, y, y.shape[1], 1024)
        return y

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: list[torch.Tensor], plan: Plan, spec: LayerSpec
    ) -> torch.Tensor:
        q, k, v = map(by_row, (q, k, v))
        (rows, heads, k_size), (kv_heads, cells, v_size), (parts, tiles, _) = q.shape, cache[1].shape, plan.tiles.shape
        sizes = k_size, v_size, _block(k_size), _block(v_size)
        _store[rows, kv_heads](k, k.stride(0), v, v.stride(0), *cache, plan.cells, cells, *sizes)
        # Few rows with long responses would leave the GPU idle, so the keys of a tile are split among programs.
        splits = 1 if parts == 1 else min(16, max(2, _PROGRAMS // (rows * kv_heads)))
        group = heads // kv_heads
        chunks = triton.cdiv((PREFILL_TILE if parts == 1 else DECODE_TILE) * group, _QUERIES)
        pieces = q.new_empty(rows, heads, parts * splits, v_size, dtype=torch.float32)
        log_sums = pieces.new_empty(pieces.shape[:3])
        _attend[parts * tiles, kv_heads * chunks, splits](
            q, q.stride(0), *cache, cells, plan.positions, plan.tiles, plan.table, pieces, log_sums,
            tiles, parts, spec.scale, spec.window or 2**30, spec.chunk or 0, spec.softcap or 0.0, kv_heads, group,
            *sizes, _QUERIES, 64 if max(sizes) * q.itemsize <= 256 else 16, num_stages=2,
        )  # fmt: skip
        out = q.new_empty(rows, heads, v_size)
        _merge[(rows * heads,)](pieces, log_sums, out, parts * splits, v_size, _block(v_size), 32, num_warps=1)
        return out if spec.sinks is None else beside_sinks(out, log_sums.logsumexp(-1, keepdim=True), spec)

    def nucleus(self, p: torch.Tensor, top_p: float) -> torch.Tensor:
        floor = p.new_empty(len(p), 1)
        _nucleus[(len(p),)](p, floor, top_p, p.shape[1], 8192, num_warps=16)
        return floor


@triton.jit
def _rotate(x, stride, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, DOWN: tl.constexpr, ALONG: tl.constexpr):
    row, head, i = tl.program_id(0).to(tl.int64), tl.arange(0, DOWN)[:, None], tl.arange(0, ALONG)[None, :]
    at, inside = x + row * stride + head * 2 * HALF + i, (head < HEADS) & (i < HALF)
    c = tl.load(cos + (2 * row + 1) * HALF + i, i < HALF).to(tl.float32)
    s = tl.load(sin + (2 * row + 1) * HALF + i, i < HALF).to(tl.float32)
    a, b = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    tl.debug_barrier()  # Where threads hold the same element, none may write before all have read.
    tl.store(at, a * c - b * s, inside)
    tl.store(at + HALF, b * c + a * s, inside)


@triton.jit
def _gate(x, y, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * WIDTH + i, i < WIDTH).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(y + row * WIDTH + i, gate * tl.sigmoid(gate) * up, i < WIDTH)


@triton.jit(do_not_specialize=["capacity"])
def _store(
    k, k_stride, v, v_stride, keys, values, cells, capacity,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cell, i, j = head * capacity + tl.load(cells + row), tl.arange(0, K_BLOCK), tl.arange(0, V_BLOCK)
    tl.store(keys + cell * K + i, tl.load(k + row * k_stride + head * K + i, i < K), i < K)
    tl.store(values + cell * V + j, tl.load(v + row * v_stride + head * V + j, j < V), j < V)


@triton.jit(do_not_specialize=["capacity", "tiles_in_part", "parts", "window"])
def _attend(
    q, q_stride, keys, values, capacity, positions, tiles, table, pieces, log_sums, tiles_in_part, parts, scale, window,
    CHUNK: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes some queries of one tile and key head, and one split of the tile's keys."""
    tile, head = tiles + 5 * tl.program_id(0), (tl.program_id(1) % KV_HEADS).to(tl.int64)
    skipped = tl.program_id(1) // KV_HEADS * QUERIES
    left = tl.load(tile + 1) * GROUP - skipped
    piece = tl.program_id(0) // tiles_in_part * tl.num_programs(2) + tl.program_id(2)
    keys, values, count = keys + head * capacity * K, values + head * capacity * V, parts * tl.num_programs(2)
    if left > 16:
        _attend_queries(
            q, q_stride, keys, values, positions, tile, table, pieces, log_sums, piece, count, head, skipped, scale,
            window, CHUNK, CAP, KV_HEADS, GROUP, K, V, K_BLOCK, V_BLOCK, QUERIES, KEYS,
        )  # fmt: skip
    elif left > 0:
        _attend_queries(
            q, q_stride, keys, values, positions, tile, table, pieces, log_sums, piece, count, head, skipped, scale,
            window, CHUNK, CAP, KV_HEADS, GROUP, K, V, K_BLOCK, V_BLOCK, 16, KEYS,
        )  # fmt: skip


@triton.jit
def _attend_queries(
    q, q_stride, keys, values, positions, tile, table, pieces, log_sums, piece, count, head, skipped, scale, window,
    CHUNK: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    query, i, j = skipped + tl.arange(0, QUERIES), tl.arange(0, K_BLOCK)[None, :], tl.arange(0, V_BLOCK)[None, :]
    real = query < tl.load(tile + 1) * GROUP
    row, q_head = tl.load(tile) + query // GROUP, head * GROUP + query % GROUP
    position = tl.load(positions + row, real, 2**30).to(tl.int32)
    own = position - tl.load(tile + 3).to(tl.int32)  # Counted among the tile's keys.
    reach = tl.zeros_like(own) + window  # How many keys each sees, its own included.
    if CHUNK > 0:
        reach = tl.minimum(reach, position % CHUNK + 1)
    x = tl.load(q + (row * q_stride + q_head * K)[:, None] + i, real[:, None] & (i < K), 0.0)
    listed, total = table + tl.load(tile + 2), tl.load(tile + 4).to(tl.int32)
    low = tl.minimum(tl.maximum(tl.min(tl.where(real, own - reach + 1, total)), 0), total)
    share = tl.cdiv(total - low, KEYS * tl.num_programs(2)) * KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(low + share, total)
    top, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    out = tl.zeros((QUERIES, V_BLOCK), tl.float32)
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        cell = tl.load(listed + key, key < high, 0)[:, None]
        k = tl.load(keys + cell * K + i, (key < high)[:, None] & (i < K), 0.0)
        v = tl.load(values + cell * V + j, (key < high)[:, None] & (j < V), 0.0)
        scores = tl.dot(x, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        behind = own[:, None] - key[None, :]
        scores = tl.where((key < high)[None, :] & (behind >= 0) & (behind < reach[:, None]), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = tl.dot(weights.to(v.dtype), v, out * kept[:, None], input_precision="ieee")
        top, mass = new_top, mass * kept + tl.sum(weights, 1)
    at, mass = (row * KV_HEADS * GROUP + q_head) * count + piece, tl.maximum(mass, 1e-30)
    tl.store(pieces + at[:, None] * V + j, out / mass[:, None], real[:, None] & (j < V))
    tl.store(log_sums + at, top + tl.log(mass), real)


@triton.jit(do_not_specialize=["count"])
def _merge(pieces, log_sums, out, count, V: tl.constexpr, V_BLOCK: tl.constexpr, MOST: tl.constexpr):
    query, piece, j = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, V_BLOCK)
    at = query * count + piece
    log_sum = tl.load(log_sums + at, piece < count, -float("inf"))
    weights = tl.exp(log_sum - tl.max(log_sum))
    own = tl.load(pieces + at[:, None] * V + j[None, :], (piece < count)[:, None] & (j < V)[None, :], 0.0)
    tl.store(out + query * V + j, tl.sum(own * weights[:, None], 0) / tl.sum(weights), j < V)


@triton.jit
def _nucleus(p, floors, top_p, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Finds the floor's 30 bits, two in each pass over the row."""
    row, floor = p + tl.program_id(0).to(tl.int64) * WIDTH, tl.full((), 0, tl.int32)
    for turn in range(15):
        step = 1 << (28 - 2 * turn)
        whole = tl.zeros((BLOCK,), tl.float32)
        first, second, third = whole, whole, whole
        for start in range(0, WIDTH, BLOCK):
            x = tl.load(row + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < WIDTH, 0.0)
            above = x.to(tl.int32, bitcast=True) - floor
            whole += x
            first += tl.where(above >= step, x, 0.0)
            second += tl.where(above >= 2 * step, x, 0.0)
            third += tl.where(above >= 3 * step, x, 0.0)
        needed = top_p * tl.sum(whole)
        floor += step * tl.where(tl.sum(third) >= needed, 3, tl.where(tl.sum(second) >= needed, 2, 0))
        floor += step * ((tl.sum(first) >= needed) & (tl.sum(second) < needed)).to(tl.int32)
    tl.store(floors + tl.program_id(0), floor.to(tl.float32, bitcast=True))
