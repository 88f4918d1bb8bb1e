"""The operations in C. `cpu.c` is compiled for this processor on first use, and the result is cached."""

import ctypes
from pathlib import Path

import torch

from hybridrl.engine.attention import LayerSpec
from hybridrl.engine.compiled import compiled
from hybridrl.rollout.native.kernels.plain import Kernels, Plan, Projection, by_row

# Each argument is a pointer, an integer or a double.
_SIGNATURES = dict(
    pack="ppii", linear="ppppiiii", norm="pppiid", rotate="pippiii", gate="ppii", remember="pippiiii",
    attend="pipppppppiiiiiiiidd",
)  # fmt: skip


class CKernels(Kernels):
    """They run on PyTorch's own OpenMP threads."""

    name = "C"

    def __init__(self, dtype: torch.dtype) -> None:
        self._c, self._dtype = compiled(Path(__file__).with_suffix(".c"), dtype), dtype
        # From so many rows on, PyTorch multiplies. Only it uses the matrix units of Intel and ARM.
        units = torch.cpu.get_capabilities() if dtype == torch.bfloat16 else {}
        self._many_rows = 0 if units.get("bf16") else 32 if units.get("amx_bf16") else 256
        self._panel = ctypes.c_int64.in_dll(self._c, "panel_width").value
        types = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
        for name, signature in _SIGNATURES.items():
            getattr(self._c, name).argtypes = [types[letter] for letter in signature]

    def release_threads(self) -> None:
        # Once its threads outnumber the cores, GNU OpenMP lets them sleep between any two kernels.
        if pause := getattr(self._c, "omp_pause_resource_all", None):
            pause(1)

    def linear(self, x: torch.Tensor, layer: Projection, onto: torch.Tensor | None = None) -> torch.Tensor:
        rows, (outputs, inputs) = x.shape[0], layer.weight.shape
        words, odd = divmod(inputs * x.itemsize, 4)
        if rows >= self._many_rows or odd:
            return super().linear(x, layer, onto)
        if layer.packed is None:
            layer.packed = x.new_empty(-(-outputs // self._panel), inputs, self._panel)
            self._c.pack(layer.weight.data_ptr(), layer.packed.data_ptr(), words, outputs)
        x, y = x.contiguous(), x.new_empty(rows, outputs) if onto is None else onto
        bias = None if layer.bias is None else layer.bias.data_ptr()
        self._c.linear(x.data_ptr(), layer.packed.data_ptr(), bias, y.data_ptr(), y is onto, rows, words, outputs)
        return y

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x, size = x.contiguous(), x.shape[-1]
        y = torch.empty_like(x)
        self._c.norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), x.numel() // size, size, eps)
        return y

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x, (rows, heads, size) = by_row(x), x.shape
        self._c.rotate(x.data_ptr(), x.stride(0), cos.data_ptr(), sin.data_ptr(), rows, heads, size // 2)
        return x

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(x.shape[0], x.shape[1] // 2)
        self._c.gate(x.data_ptr(), y.data_ptr(), *y.shape)
        return y

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: list[torch.Tensor], plan: Plan, spec: LayerSpec
    ) -> torch.Tensor:
        if not q.dtype == k.dtype == v.dtype == self._dtype:
            return super().attend(q, k, v, cache, plan, spec)
        q, k, v = map(by_row, (q, k, v))
        (rows, heads, k_size), (kv_heads, cells, v_size) = q.shape, cache[1].shape
        for new, stored in zip((k, v), cache, strict=True):
            self._c.remember(
                new.data_ptr(), new.stride(0), stored.data_ptr(), plan.cells.data_ptr(), rows, *stored.shape
            )
        out, log_sums = (q.new_empty(rows, heads, size, dtype=torch.float32) for size in (v_size, 1))
        self._c.attend(
            q.data_ptr(), q.stride(0),
            *(x.data_ptr() for x in (*cache, out, log_sums, plan.positions, plan.tiles, plan.table)),
            *plan.tiles.shape[:2], kv_heads, heads // kv_heads, cells, k_size, v_size,
            min(spec.window or 2**30, 2**30), spec.scale, spec.softcap or 0,
        )  # fmt: skip
        return out.to(self._dtype)
