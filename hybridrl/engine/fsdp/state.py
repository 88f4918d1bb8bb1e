"""The training state of a model under FSDP2, on `torch.distributed.checkpoint`.

Tensors are keyed by name and described whole, so the files fit any layout. Only tensors go through that library, which
would pickle anything else: the optimizer's counters have a file of their own.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from hybridrl.engine.fsdp.average import Average
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.engine.hf.parts import is_experts_adapter, text_only_name, tower
from hybridrl.engine.safe_pickle import check_metadata
from hybridrl.errors import HybridRLError
from hybridrl.protocol import serialization

_OPTIMIZER_FILE = "optimizer.safetensors"
_FORMAT: dict[str, Any] = {"kind": "FSDP2 optimizer", "version": 1}

# A writer beside training needs a process group that nothing else uses, not even another model's writer.
_writer_groups: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def save(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    path: str,
    background: bool,
    average: Average | None = None,
) -> Callable[[], None]:
    tensors = {f"model.{name}": weight.detach() for name, weight in _weights(model).items()} | _random_states()
    tensors |= _averaged(average)
    record = _take_apart(model, optimizer, tensors) if optimizer else None
    Path(path).mkdir(parents=True, exist_ok=True)
    group = None
    if background:
        tensors = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        group = _writer_groups[model] = _writer_groups.get(model) or dist.new_group(backend="gloo")
    if dist.get_rank() == 0:
        serialization.save(record, Path(path, _OPTIMIZER_FILE), **_FORMAT)

    def write() -> None:
        try:
            with _first_failure():
                dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path), process_group=group)
        finally:
            tensors.clear()

    if background:
        return write
    write()
    return lambda: None


def load(model: nn.Module, optimizer: torch.optim.Optimizer | None, path: str, average: Average | None = None) -> None:
    reader = StateReader(path)
    if not Path(path, _OPTIMIZER_FILE).is_file():
        raise HybridRLError(f"{Path(path, _OPTIMIZER_FILE)} is missing. If Megatron saved this, only it can resume.")
    names = _saved_names(model, reader.shapes)
    tensors = {f"model.{name}": weight.detach() for name, weight in names.items()}
    saved = {(key, shape) for key, shape in reader.shapes.items() if key.startswith("model.")}
    if differing := saved ^ {(key, tensor.shape) for key, tensor in tensors.items()}:
        raise HybridRLError(f"{path} holds another model: they differ in {min(differing)[0].removeprefix('model.')}.")
    tensors |= {key: weight for key, weight in _averaged(average).items() if key in reader.shapes}
    # A rank that did not exist keeps its own.
    random = {key: state for key, state in _random_states().items() if reader.shapes.get(key) == state.shape}
    if optimizer:
        record = serialization.load(Path(path, _OPTIMIZER_FILE), **_FORMAT)
        if (theirs := record and record["class"]) != (ours := type(optimizer).__name__):
            raise HybridRLError(f"{path} holds the state of {theirs or 'no optimizer'}, and this run uses {ours}.")
        _put_together(names, optimizer, record, tensors)
    with _first_failure():
        dcp.load(tensors | random, storage_reader=reader)
    for key, state in random.items():
        _generators()[key.rpartition(".")[2]].set_rng_state(state)


class StateReader(dcp.FileSystemReader):
    """Reads a folder of either engine's, without unpickling more than `check_metadata` allows."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self._checked = check_metadata(path)
        entries: dict[str, Any] = self._checked.state_dict_metadata
        self.shapes: dict[str, torch.Size] = {key: entry.size for key, entry in entries.items()}

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._checked

    def whole(self, key: str) -> torch.Tensor:
        """One tensor in float32, on this process alone."""
        tensor, planner = torch.empty(self.shapes[key]), dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({key: tensor}, self._checked, is_coordinator=True)
        self.set_up_storage_reader(self._checked, is_coordinator=True)
        self.read_data(planner.create_local_plan(), planner).wait()
        return tensor


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Under LoRA only those that learn: the rest is in the base model's files."""
    weights = dict(distinct_weights(model))
    lora = any(".lora_" in name for name in weights)
    return {name: weight for name, weight in weights.items() if weight.requires_grad or not lora}


def _averaged(average: Average | None) -> dict[str, torch.Tensor]:
    return {f"average.{name}": weight for name, weight in average.weights.items()} if average else {}


def _saved_names(model: nn.Module, keys: Collection[str]) -> dict[str, torch.Tensor]:
    """The weights under the names that a state has for them.

    It may be that of a multimodal model's language part alone, or lack adapters on fused experts. What it lacks
    of those stays as the run began, which computes the same.
    """
    weights = _weights(model)
    if not any(f"model.{name}" in keys for name in weights if name != text_only_name(name)):
        unsaved = {name for name in tower(model) if f"model.{name}" not in keys}
        weights = {text_only_name(name): weight for name, weight in weights.items() if name not in unsaved}
    if not any(is_experts_adapter(key) for key in keys):
        weights = {name: weight for name, weight in weights.items() if not is_experts_adapter(name)}
    return weights


def _generators() -> dict[str, Any]:
    device = torch.accelerator.current_accelerator(check_available=True)
    module = torch.get_device_module(device) if device else None
    return {"host": torch} | ({"device": module} if getattr(module, "is_initialized", bool)() else {})


def _random_states() -> dict[str, torch.Tensor]:
    return {f"random.{dist.get_rank()}.{name}": each.get_rng_state() for name, each in _generators().items()}


def _take_apart(model: nn.Module, optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Add to `tensors` the moments, which have their weight's shape, and return all else."""
    states: dict[str, dict[str, Any]] = {}
    for name, weight in model.named_parameters():
        moments, small = [], {}
        for key, value in optimizer.state.get(weight, {}).items():
            shaped = torch.is_tensor(value) and value.ndim > 0
            if shaped and value.shape == weight.shape and isinstance(value, DTensor) == isinstance(weight, DTensor):
                moments.append(key)
                tensors[f"optimizer.{key}.{name}"] = value
            elif shaped and isinstance(weight, DTensor):
                raise HybridRLError(f"Cannot save {type(optimizer).__name__}: its {key} is not sharded as a weight is.")
            else:
                small[key] = value
        if moments or small:
            states[name] = {"moments": moments, "small": small}
    # Settings come from the config of the run that resumes. But some optimizers keep what they learn among them.
    learnt = [
        {k: v for k, v in group.items() if k not in ("params", "lr") and v is not optimizer.defaults.get(k)}
        for group in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "states": states, "groups": learnt}


def _put_together(
    weights: dict[str, Any], optimizer: torch.optim.Optimizer, record: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> None:
    """Give the optimizer its small values, and moments that are also added to `tensors` to be filled."""
    optimizer.state.clear()
    for name, saved in record["states"].items():
        weight = weights[name]
        state = optimizer.state[weight]
        for key in saved["moments"]:
            state[key] = tensors[f"optimizer.{key}.{name}"] = torch.zeros_like(weight)
        for key, value in saved["small"].items():
            counts_on_host = not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
            stays = not torch.is_tensor(value) or (value.ndim == 0 and counts_on_host)
            state[key] = value if stays else value.to(weight.device)
    for group, learnt in zip(optimizer.param_groups, record["groups"], strict=True):
        group.update(learnt)


@contextlib.contextmanager
def _first_failure() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # It is no `Exception`, so no caller would catch it.
        raise next(iter(error.failures.values()))[0] from None
