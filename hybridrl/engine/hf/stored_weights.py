"""Reading parts of a Hugging Face checkpoint, under the names and in the shapes that the model has in memory."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from hybridrl.engine.hf.parts import text_only_name
from hybridrl.errors import HybridRLError

_ALL = slice(None)


def weight_files(path: str) -> list[str]:
    """The model's files on this node, fetched from the hub if need be. Empty if it has neither usual format."""

    def find(name: str) -> str | None:
        try:
            return cached_file(path, name)
        except OSError:
            return None

    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if file := find(name):
            return [file]
        if index := find(f"{name}.index.json"):
            files = {
                part: find(part) for part in sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
            }
            if missing := [part for part, file in files.items() if file is None]:
                raise HybridRLError(f"{path} lacks {missing[0]}, which its {name}.index.json names.")
            return list(map(str, files.values()))
    return []


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[slice], torch.Tensor]  # A range of its first dimension.


def _contents(file: str) -> dict[str, _Stored]:
    if not file.endswith(".safetensors"):  # Mapped, and read as tensors only, so a node's ranks share its pages.
        return {key: _Stored(tuple(t.shape), partial(_rows, t)) for key, t in load_state_dict(file).items()}
    try:
        with safe_open(file, "pt") as opened:
            shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise HybridRLError(f"Cannot read {file}: {error}") from None
    return {key: _Stored(shape, partial(_read, file, key)) for key, shape in shapes.items()}


def _read(file: str, key: str, rows: slice) -> torch.Tensor:
    # Mapped anew for each tensor, so that the pages that were read do not pile up in this process.
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key) if rows == _ALL else opened.get_slice(key)[rows]


def _rows(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor if rows == _ALL else tensor[rows]


def unread_weights(model: Any, files: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Layers of multi-token prediction, which transformers leaves in the files. Some families number them on."""
    text = model.config.get_text_config()
    depth, more = (getattr(text, name, None) or 0 for name in ("num_hidden_layers", "num_nextn_predict_layers"))
    patterns = [r"(^|\.)mtp[._]", *(rf"^model\.(language_model\.)?layers\.{depth + i}\." for i in range(more))]
    if any(re.search(patterns[0], name) for name in model.state_dict()):
        return
    unread = {key: x for file in files for key, x in _contents(file).items() if re.search("|".join(patterns), key)}
    for key, stored in unread.items():
        if scales := unread.get(f"{key}_scale_inv"):
            yield key, _from_fp8(stored.read(_ALL), scales.read(_ALL), Path(files[0]).with_name("config.json"))
        elif not key.endswith("_scale_inv"):
            yield key, stored.read(_ALL)


def _from_fp8(weight: torch.Tensor, scales: torch.Tensor, config: Path) -> torch.Tensor:
    """An export's config says nothing of quantization."""
    sizes = json.loads(config.read_text())["quantization_config"].get("weight_block_size") or ()
    for dimension, size in zip((-2, -1), sizes, strict=False):
        scales = scales.float().repeat_interleave(size, dimension).narrow(dimension, 0, weight.shape[dimension])
    return (weight.float() * scales).bfloat16()


@dataclass
class _Conversion:
    """One of transformers' converters, with the stored tensors that each of its patterns takes."""

    model: Any
    name: str
    converter: Any
    sources: dict[str, list[_Stored]] = field(default_factory=dict)

    def run(self, read: Callable[[_Stored], torch.Tensor], among: slice = _ALL) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for source in sources[among]:
                converter.add_tensor(self.name, pattern, pattern, partial(read, source))
        try:
            made = converter.convert(self.name, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise HybridRLError(f"The files of {self.model.name_or_path} do not make up {self.name}: {error}") from None
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def read(self, name: str, rows: slice) -> torch.Tensor:
        first, *rest = self.converter.operations
        stacks = isinstance(first, loading.MergeModulelist) and first.dim == 0
        if stacks and all(isinstance(each, loading.Concatenate) and each.dim > 0 for each in rest):
            return self.run(lambda source: source.read(_ALL), rows)[name]  # Rows are experts: read only those.
        return _rows(self.run(lambda source: source.read(_ALL))[name], rows)


class StoredWeights:
    """What `files` hold of `model`. Only their headers are read until a tensor is asked for."""

    def __init__(self, model: Any, files: list[str]) -> None:
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        wanted, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        # Converters look up shapes, by which time adapters may have wrapped a module, or a weight been packed.
        model = copy.copy(model)
        model.get_parameter = {name: torch.empty(x.shape, device="meta") for name, x in wanted.items()}.__getitem__
        stored = {key: tensor for file in files for key, tensor in _contents(file).items()}
        self._weights: dict[str, _Stored] = {}
        conversions: dict[str, _Conversion] = {}
        of_text_only = {text_only_name(name): name for name in wanted}
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            elif name not in wanted and pattern is None:
                name = of_text_only.get(key, name)
            if name in wanted and pattern is None:
                self._weights[name] = stored[key]
            elif name in wanted and pattern is not None:
                conversion = conversions.setdefault(name, _Conversion(model, name, by_pattern[pattern]))
                conversion.sources.setdefault(pattern, []).append(stored[key])
        for conversion in conversions.values():
            for name, made in conversion.run(lambda source: torch.empty(source.shape, device="meta")).items():
                self._weights[name] = _Stored(tuple(made.shape), partial(conversion.read, name))
        for name, (shape, _) in self._weights.items():
            if name in wanted and shape != tuple(wanted[name].shape):
                raise HybridRLError(
                    f"{Path(files[0]).parent} has {name} of shape {shape}, where {tuple(wanted[name].shape)} is needed."
                )
        self.files = files
        self.transforms = [each for each in transforms if each.was_used()]
        tied: dict[int, list[str]] = {}
        for name, tensor in wanted.items():
            tied.setdefault(id(tensor), []).append(name)
        self._copies = {names[0]: [name for name in names if name in self._weights] for names in tied.values()}
        self.missing = {name for name, copies in self._copies.items() if not copies}

    def read(self, name: str, rows: slice = _ALL) -> torch.Tensor:
        """A weight by its first name, though the files may hold it under one that it is tied to."""
        return self._weights[self._copies[name][0]].read(rows)

    def breaks_ties(self) -> bool:
        """Whether the files hold different values for weights that the config ties."""
        pairs = [(self._weights[a[0]], self._weights[b]) for a in self._copies.values() for b in a[1:]]
        return any(
            not torch.equal(first.read(rows), second.read(rows))
            for first, second in pairs
            for rows in (slice(i, min(i + 4096, first.shape[0])) for i in range(0, first.shape[0], 4096))
        )
