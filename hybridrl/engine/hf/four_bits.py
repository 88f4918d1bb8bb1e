"""QLoRA's frozen base: matrices in bitsandbytes' NF4, restored one layer at a time."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from hybridrl.engine.hf.parts import blocks, fused_experts, language_part, standing_in
from hybridrl.errors import ConfigError, import_extra

BLOCK = 64  # Values that share a scale.
BYTES = BLOCK // 2 + 4  # For a block: its codes, its scale in bfloat16, and its `_mask`.


@cache
def load_bitsandbytes() -> Any:
    """On some CPUs it would fetch a kernel from the hub as it is imported, if it found the package `kernels`."""
    hub, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        return import_extra("bitsandbytes", "qlora")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hub} if hub else {})


def quantize(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each row's bytes, typed as the `dtype` of the passes, so that FSDP shards them by rows and casts nothing."""
    exact = weight.bfloat16().float()  # So that bfloat16 holds its scales.
    codes, state = load_bitsandbytes().functional.quantize_4bit(exact, blocksize=BLOCK, quant_type="nf4")
    words = codes.view(len(state.absmax), -1).view(torch.int16)
    scales, mask = state.absmax[:, None].bfloat16().view(torch.int16), _mask(words)
    return torch.cat([words ^ mask, scales, mask], 1).view(*weight.shape[:-1], -1).view(dtype)


def _mask(words: torch.Tensor) -> torch.Tensor:
    """For each block, a word whose XOR makes all of its words normal numbers.

    FSDP in torch 2.11 takes no integers, and on a GPU its copies turn every NaN into the same one.
    """
    exponents = ((words >> 8) & 127).long()
    unfit = torch.zeros(len(words), 128, dtype=torch.uint8, device=words.device)
    unfit.scatter_(1, exponents, 1).scatter_(1, exponents ^ 127, 1)
    return (unfit[:, 1:].argmin(1, keepdim=True) + 1).short() << 8


def restore(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    functional, parts = load_bitsandbytes().functional, packed.view(torch.int16).view(-1, BYTES // 2)
    codes, scales = (parts[:, :-2] ^ parts[:, -1:]).view(torch.uint8), parts[:, -2].view(torch.bfloat16).float()
    state = functional.QuantState(scales, torch.Size((len(parts), BLOCK)), None, BLOCK, "nf4", dtype)
    return functional.dequantize_4bit(codes.view(-1, 1), state).view(*packed.shape[:-1], -1)


def quantizable(model: Any) -> list[nn.Parameter]:
    """The language model's matrices, without routers and embeddings. Those of odd widths stay as they are."""
    found = {}
    for block in blocks(language_part(model)):
        linear = [f"{name}.weight" for name, module in block.named_modules() if isinstance(module, nn.Linear)]
        for name in (*linear, *fused_experts(block)):
            weight = block.get_parameter(name)
            if not ({"lora_A", "lora_B", "gate", "router"} & set(name.split(".")) or weight.shape[-1] % BLOCK):
                found[id(weight)] = weight
    return list(found.values())


def hold_in_four_bits(model: Any, dtype: torch.dtype) -> set[str]:
    """Give its frozen matrices the shape of their packed form. Returns their names."""
    if not (chosen := quantizable(model)):
        raise ConfigError(f"load_in_4bit: {model.name_or_path} has no matrix whose width is a multiple of {BLOCK}.")
    load_bitsandbytes()
    for weight in chosen:
        shape = *weight.shape[:-1], weight.shape[-1] // BLOCK * BYTES // dtype.itemsize
        packed = torch.empty(shape, dtype=dtype, device="meta") if weight.is_meta else quantize(weight, dtype)
        torch.utils.swap_tensors(weight, nn.Parameter(packed, requires_grad=False))
    ids = set(map(id, chosen))
    for block in blocks(language_part(model)):
        places = [(m, name) for m in block.modules() for name, p in m.named_parameters(recurse=False) if id(p) in ids]
        block.forward = partial(_restored, places, block.forward)
    return {name for name, weight in model.named_parameters() if id(weight) in ids}


def _restored(places: list[tuple[nn.Module, str]], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    packed = {place: getattr(*place) for place in places}
    with standing_in({place: restore(weight, weight.dtype) for place, weight in packed.items()}):
        return forward(*args, **kwargs)
