"""Stands in for the CPU kernels of SGLang 1.0.1, which its wheels lack. Only the engine's processes import it."""

import numpy as np
import torch


def _rotate(x, bits):
    return (x << np.uint32(bits)) | (x >> np.uint32(32 - bits))


def _murmur3(seeds, positions, columns):
    """MurmurHash3, 32 bits, of four words for each row and column."""
    seeds = seeds.numpy()[:, None]
    state = np.zeros((1, 1), np.uint32)
    for word in (seeds, seeds >> np.uint64(32), positions.numpy()[:, None], columns.numpy()[None]):
        word = _rotate(word.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = _rotate(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(16)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> np.uint32(shift))) * np.uint32(factor)
    return torch.from_numpy(state)


_library = torch.library.Library("sgl_kernel", "FRAGMENT")
_library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_library.impl("murmur_hash32_cpu", _murmur3, "CPU")


def __getattr__(name):
    """The other CPU kernels are imported, but serve only speculative decoding."""
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"The shim has no {name}")

    return absent
