"""What a model is, by its content and not by its path, so that a resumed run can tell if it is another."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from transformers import PreTrainedConfig

from hybridrl.config.sections.model import ATTENTION_OVERRIDES, ModelConfig
from hybridrl.engine.hf.stored_weights import weight_files

Identity = dict[str, Any]  # Aspects by name, as JSON values.

_BUDGET = 512 << 20  # Of a larger model, about this much is read, spread over all its tensors.
_BLOCK = 1 << 16
_ADAPTER_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def model_identity(model: ModelConfig, tokenizer: Any = None, adapter: dict[str, Any] | None = None) -> Identity:
    config = PreTrainedConfig.get_config_dict(model.path)[0] | model.override_config
    unimportant = ("_", "transformers_version", *ATTENTION_OVERRIDES)
    aspects = {f"config.{key}": value for key, value in config.items() if not key.startswith(unimportant)}
    aspects["weights"] = weights_digest(model.path)
    if tokenizer is not None:
        aspects["vocabulary"] = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
    if adapter is not None:
        aspects |= {f"adapter.{key}": adapter.get(key) for key in _ADAPTER_KEYS}
    if model.get("load_in_4bit"):
        aspects["load_in_4bit"] = True
    return json.loads(json.dumps(aspects, default=str))


def weights_digest(path: str) -> str:
    """The same however the tensors are divided into safetensors files."""
    return _digest(tuple((file, os.stat(file).st_mtime_ns, os.stat(file).st_size) for file in weight_files(path)))


@functools.lru_cache(maxsize=8)  # Colocated roles usually start from one model.
def _digest(files: tuple[tuple[str, int, int], ...]) -> str:
    stretches = {file: list(_stretches(file, size)) for file, _, size in files}
    stride = _BLOCK * max(1, sum(end - start for each in stretches.values() for _, start, end in each) // _BUDGET)
    digests = []
    for file, each in stretches.items():
        with open(file, "rb") as stream:
            digests += [label + _sample(stream, start, end, stride) for label, start, end in each]
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _stretches(file: str, size: int) -> Iterator[tuple[str, int, int]]:
    """Each tensor's label and place; a file of another format is one stretch."""
    if not file.endswith(".safetensors"):
        yield "", 0, size
        return
    with open(file, "rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            yield f"{name} {entry['dtype']} {entry['shape']}", start, end


def _sample(stream: BinaryIO, start: int, end: int, stride: int) -> str:
    digest = hashlib.sha256()
    for offset in range(start, end, stride):
        stream.seek(offset)
        digest.update(stream.read(min(_BLOCK, end - offset)))
    return digest.hexdigest()
