"""Reading `torch.distributed.checkpoint`'s `.metadata`, which is a pickle, without running what it names."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata, TensorStorageMetadata

from hybridrl.errors import HybridRLError

_PATHS = {"PosixPath", "WindowsPath"}
# Records that only hold values.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise HybridRLError(f"it names {module}.{name}")
        return super().find_class(module, name)


def check_metadata(folder: str | os.PathLike[str]) -> Metadata:
    """The folder's metadata, if it describes only tensors, in files of that folder that are all there."""
    file = Path(folder, ".metadata")
    try:
        with file.open("rb") as stream:
            metadata = _Unpickler(stream).load()
        ends = _file_ends(metadata)
    except HybridRLError as error:
        raise HybridRLError(f"{file} is refused: {error}.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise HybridRLError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    for name, end in ends.items():
        if not (data := Path(folder, name)).is_file():
            raise HybridRLError(f"{data} is missing.")
        if (size := data.stat().st_size) < end:
            raise HybridRLError(f"{data} is cut short: it has {size} of {end} bytes.")
    return metadata


def _file_ends(metadata: Any) -> dict[str, int]:
    if not isinstance(metadata, Metadata):
        raise HybridRLError(f"it holds a {type(metadata).__name__}")
    for key, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):  # PyTorch's reader would unpickle it without restriction.
            raise HybridRLError(f"{key} is not a tensor")
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        name = place.relative_path
        if Path(name).name != name:
            raise HybridRLError(f"it points outside its folder, to {name}")
        ends[name] = max(ends.get(name, 0), place.offset + place.length)
    return ends
