"""`DataProto`, the batch that travels between the driver and the workers."""

from __future__ import annotations

import builtins
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from hybridrl.protocol import columns, serialization
from hybridrl.protocol.columns import Column, Handle, LazyColumn, Ragged, Stored

FORMAT_VERSION = 1
Keys = str | Iterable[str] | None


@dataclass
class DataProtoItem:
    """One row of a `DataProto`."""

    batch: TensorDict | None
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]


class DataProto:
    """Rows of tensors (`batch`) and of NumPy values (`non_tensor_batch`), with `meta_info` about all of them.

    A tensor column may be ragged or lie in the object store. `proto["name"]` gives one column in its padded form
    and leaves the others as they are; `proto.batch` pads them all, for good, so that they can be edited in place.
    A stored column of arrays, which has no padded form, is reached by its name alone.
    """

    def __init__(
        self,
        batch: TensorDict | None = None,
        non_tensor_batch: dict[str, np.ndarray] | None = None,
        meta_info: dict[str, Any] | None = None,
    ) -> None:
        self._dense = batch
        self._lazy: dict[str, LazyColumn] = {}
        self._fills: dict[str, float] = {}  # What each once-ragged column was padded with, to strip it again.
        self.non_tensor_batch = {} if non_tensor_batch is None else non_tensor_batch
        self.meta_info = {} if meta_info is None else meta_info
        self.check_consistency()

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, Column] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        num_batch_dims: int = 1,
        auto_padding: bool = False,
    ) -> DataProto:
        """`auto_padding` is accepted for verl's sake: here any batch splits over any group."""
        tensors = tensors or {}
        arrays = {key: _as_array(value) for key, value in (non_tensors or {}).items()}
        _check_rows([*tensors.items(), *arrays.items()])
        eager = {key: value for key, value in tensors.items() if not isinstance(value, LazyColumn)}
        shape = next(iter(eager.values())).shape[:num_batch_dims] if eager else None
        proto = cls(TensorDict(eager, batch_size=shape) if eager else None, arrays, meta_info)
        proto._lazy = {key: value for key, value in tensors.items() if isinstance(value, LazyColumn)}
        return proto

    @classmethod
    def from_single_dict(
        cls, data: Mapping[str, Any], meta_info: dict[str, Any] | None = None, auto_padding: bool = False
    ) -> DataProto:
        tensors = {key: value for key, value in data.items() if isinstance(value, Column)}
        return cls.from_dict(tensors, {key: data[key] for key in data if key not in tensors}, meta_info)

    @classmethod
    def from_tensordict(cls, tensor_dict: TensorDictBase, meta_info: Mapping[str, Any] | None = None) -> DataProto:
        """A stack of objects is a column, and a single object goes into `meta_info`."""
        entries, info = dict(tensor_dict.items()), dict(meta_info or {})
        others = {key: stack.tolist() for key, stack in entries.items() if isinstance(stack, NonTensorStack)}
        info |= {key: value.data for key, value in entries.items() if isinstance(value, NonTensorData)}
        kinds = NonTensorStack, NonTensorData
        return cls.from_dict({k: v for k, v in entries.items() if not isinstance(v, kinds)}, others, info)

    def to_tensordict(self) -> TensorDict:
        """The inverse of `from_tensordict`."""
        if twice := [key for key in self.meta_info if key in self]:
            raise ValueError(f"{twice[0]} is both a column and a key of meta_info.")
        entries: dict[str, Any] = {key: NonTensorData(value) for key, value in self.meta_info.items()}
        for key in (*self.tensor_columns, *self.non_tensor_batch):
            column = self[key]
            entries[key] = column if torch.is_tensor(column) else NonTensorStack(*map(NonTensorData, column))
        return TensorDict(entries, batch_size=[len(self)])

    @property
    def batch(self) -> TensorDict | None:
        for key, column in list(self._lazy.items()):
            if not (isinstance(column, Stored) and column.objects):
                self[key] = column.dense()
        return self._dense

    @batch.setter
    def batch(self, value: TensorDict | None) -> None:
        self._dense = value
        self._lazy = {
            key: column for key, column in self._lazy.items() if isinstance(column, Stored) and column.objects
        }

    @property
    def tensor_columns(self) -> dict[str, Column]:
        """The tensor columns as they are held, lazy or not."""
        return {**({} if self._dense is None else dict(self._dense.items())), **self._lazy}

    def check_consistency(self) -> None:
        for key, value in self.non_tensor_batch.items():
            if not isinstance(value, np.ndarray):
                raise TypeError(f"non_tensor_batch[{key!r}] must be a NumPy array, not a {type(value).__name__}.")
        _check_rows([*self.tensor_columns.items(), *self.non_tensor_batch.items()])

    def __len__(self) -> int:
        if self._dense is not None and self._dense.batch_dims:
            return int(self._dense.batch_size[0])
        return next((len(column) for column in (*self.tensor_columns.values(), *self.non_tensor_batch.values())), 0)

    def __contains__(self, key: str) -> bool:
        return key in self.tensor_columns or key in self.non_tensor_batch

    def __repr__(self) -> str:
        names = [*self.tensor_columns, *self.non_tensor_batch]
        return f"DataProto({len(self)} rows, columns={names}, meta_info={list(self.meta_info)})"

    def __getitem__(self, item: Any) -> Any:
        """A name gives a column, an integer a `DataProtoItem`, and a slice, list or mask a `DataProto`."""
        if isinstance(item, str):
            if item in (tensors := self.tensor_columns):
                column, padded = tensors[item], columns.dense(tensors[item])
                if isinstance(column, Ragged) and column.editable:
                    self[item] = padded
                return padded
            return _pick(self.non_tensor_batch, [item], [*tensors])[item]
        if isinstance(item, builtins.slice):
            return self.slice(item.start, item.stop, item.step)
        if isinstance(item, int | np.integer):
            row = self.select_idxs([item])
            values = {key: value[0] for key, value in row.non_tensor_batch.items()}
            return DataProtoItem(None if row.batch is None else row.batch[0], values, self.meta_info)
        return self.select_idxs(item)

    def __setitem__(self, key: str, value: Any) -> None:
        """Add or replace a column: a tensor goes to `batch`, anything else to `non_tensor_batch`."""
        _check_rows([*self.tensor_columns.items(), *self.non_tensor_batch.items(), (key, value)])
        if key in self._lazy or isinstance(value, LazyColumn) or key in self.non_tensor_batch:
            self._drop(key)
        if isinstance(value, LazyColumn):
            self._lazy[key] = value
        elif isinstance(value, torch.Tensor | TensorDictBase):
            if self._dense is None:
                self._dense = TensorDict({}, batch_size=[len(value)])
            self._dense[key] = value
        else:
            self._drop(key)
            self.non_tensor_batch[key] = _as_array(value)

    def _drop(self, key: str) -> None:
        if isinstance(column := self._lazy.pop(key, None), Ragged):
            self._fills[key] = column.fill
        self.non_tensor_batch.pop(key, None)
        if self._dense is not None:
            self._dense.pop(key, None)

    def _like(self, tensors: Mapping[str, Column], arrays: Mapping[str, Any], meta_info: dict[str, Any]) -> DataProto:
        proto = type(self).from_dict(tensors, arrays, meta_info)
        proto._fills = dict(self._fills)
        return proto

    def row_sums(self, key: str) -> torch.Tensor:
        """`proto[key].sum(-1)`, without padding the column."""
        return columns.row_sums(_pick(self.tensor_columns, [key])[key])

    def store(self, keys: Iterable[str], put: Callable[[Any], Handle]) -> None:
        """Move those of the named columns that exist into an object store, from which they come back when read."""
        held = {**self.tensor_columns, **self.non_tensor_batch}
        for key in held.keys() & set(keys):
            self[key] = Stored.put(held[key], put)

    def to(self, device: str | torch.device) -> DataProto:
        if (batch := self.batch) is not None:
            self.batch = batch.to(device)
        return self

    def select(
        self,
        batch_keys: Keys = None,
        non_tensor_batch_keys: Keys = None,
        meta_info_keys: Keys = None,
        deepcopy: bool = False,
    ) -> DataProto:
        """Keep the named keys; a kind of key that is not given is kept whole."""
        for key, column in _pick(self.tensor_columns, batch_keys).items():
            if isinstance(column, Ragged) and column.editable:  # An edit in place must show in both.
                self[key] = column.dense()
        tensors = _pick(self.tensor_columns, batch_keys)
        arrays, meta_info = (
            _present(self.non_tensor_batch, non_tensor_batch_keys),
            _present(self.meta_info, meta_info_keys),
        )
        if deepcopy:
            arrays, meta_info = copy.deepcopy((arrays, meta_info))
        return self._like(tensors, arrays, meta_info)

    def only(self, names: Iterable[str]) -> DataProto:
        """Those of the named columns, of either kind, that exist."""
        names = list(names)
        tensors = _present(self.tensor_columns, names)
        return self._like(tensors, _present(self.non_tensor_batch, names), dict(self.meta_info))

    def select_idxs(self, idxs: Any) -> DataProto:
        """The rows at these positions, or under this boolean mask."""
        index = np.asarray(idxs.cpu() if isinstance(idxs, torch.Tensor) else idxs)
        rows = np.arange(len(self))[index if index.size else index.astype(np.int64)]
        tensors = {key: columns.take(column, rows) for key, column in self.tensor_columns.items()}
        return self._like(tensors, {key: a[rows] for key, a in self.non_tensor_batch.items()}, dict(self.meta_info))

    def slice(self, start: int | None = None, end: int | None = None, step: int | None = None) -> DataProto:
        return self.select_idxs(np.arange(len(self))[start:end:step])

    def pop(
        self, batch_keys: Keys = None, non_tensor_batch_keys: Keys = None, meta_info_keys: Keys = None
    ) -> DataProto:
        """Move the named keys out, into a new `DataProto`."""
        tensors = _pick(self.tensor_columns, batch_keys or [])
        arrays = _pick(self.non_tensor_batch, non_tensor_batch_keys or [])
        meta_info = _pick(self.meta_info, meta_info_keys or [])
        popped = self._like(tensors, arrays, meta_info)
        for key in (*tensors, *arrays):
            self._drop(key)
        for key in meta_info:
            del self.meta_info[key]
        return popped

    def rename(self, old_keys: Keys = None, new_keys: Keys = None) -> DataProto:
        """Rename tensor columns, in place."""
        old, new = _listed(old_keys or []), _listed(new_keys or [])
        if len(old) != len(new):
            raise ValueError(f"rename got {len(old)} old keys and {len(new)} new ones.")
        if taken := [key for key in new if (key in self and key not in old) or new.count(key) > 1]:
            raise ValueError(f"rename would overwrite {taken}.")
        moved = self.pop(old).tensor_columns
        for before, after in zip(old, new, strict=True):
            self[after] = moved[before]
        return self

    def union(self, other: DataProto) -> DataProto:
        """Add the other's keys, in place. A key that both have must hold the same."""
        mine = {**self.tensor_columns, **self.non_tensor_batch}
        theirs = {**other.tensor_columns, **other.non_tensor_batch}
        _check_rows([*mine.items(), *theirs.items()])
        for ours, others in ((mine, theirs), (self.meta_info, other.meta_info)):
            for key in ours.keys() & others.keys():
                if not _same(ours[key], others[key]):
                    raise ValueError(f"Both sides of the union have {key!r}, with different values.")
        for key, column in theirs.items():
            if key not in mine:
                self[key] = column
        self._fills |= other._fills
        self.meta_info.update(other.meta_info)
        return self

    def chunk(self, chunks: int) -> list[DataProto]:
        """Exactly `chunks` consecutive parts, whose sizes differ by at most one."""
        return [self.select_idxs(rows) for rows in np.array_split(np.arange(len(self)), chunks)]

    def split(self, split_size: int) -> list[DataProto]:
        """Consecutive parts of `split_size` rows; the last may be shorter."""
        return [self.slice(start, start + split_size) for start in range(0, len(self), split_size)]

    @staticmethod
    def concat(data: Sequence[DataProto]) -> DataProto:
        """Join by rows. `meta_info` must agree, except for `metrics`, whose values are gathered into lists."""
        if not data:
            raise ValueError("There is nothing to concatenate.")
        held = [{**part.tensor_columns, **part.non_tensor_batch} for part in data]
        meta_info: dict[str, Any] = {}
        for i, part in enumerate(data):
            if differing := held[i].keys() ^ held[0].keys():
                raise ValueError(f"Parts 0 and {i} differ in the columns {sorted(differing)}.")
            for key, value in part.meta_info.items():
                if key == "metrics":
                    for metrics in value if isinstance(value, list) else [value]:
                        for name, number in metrics.items():
                            meta_info.setdefault(key, {}).setdefault(name, []).append(number)
                elif not _same(meta_info.setdefault(key, value), value):
                    raise ValueError(f"The parts disagree on meta_info[{key!r}].")
        return data[0]._like(
            *_by_kind({key: columns.concat([part[key] for part in held]) for key in held[0]}), meta_info
        )

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> DataProto:
        rows = np.arange(len(self))
        return self.select_idxs(np.repeat(rows, repeat_times) if interleave else np.tile(rows, repeat_times))

    def sample_level_repeat(self, repeat_times: Any) -> DataProto:
        """Repeat each row its own number of times."""
        return self.select_idxs(np.repeat(np.arange(len(self)), np.asarray(repeat_times)))

    def reorder(self, indices: Any) -> None:
        self.__dict__.update(self.select_idxs(indices).__dict__)

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: dict[str, Any] | None = None,
    ) -> Iterator[DataProto]:
        """Mini-batches for several epochs. `dataloader_kwargs` are those of a `DataLoader`, such as `shuffle`."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        positions: Any = range(len(self))
        loader = torch.utils.data.DataLoader(
            positions, mini_batch_size, generator=generator, **(dataloader_kwargs or {})
        )
        return (self.select_idxs(rows) for _ in range(epochs) for rows in loader)

    def save_to_disk(self, filepath: str | os.PathLike[str]) -> None:
        tensors, arrays = _by_kind({key: columns.dense(column) for key, column in self.tensor_columns.items()})
        tensors = {key: t.to_dict() if isinstance(t, TensorDictBase) else t for key, t in tensors.items()}
        content = {"batch": tensors, "non_tensor_batch": self.non_tensor_batch | arrays, "meta_info": self.meta_info}
        serialization.save({**content, "rows": len(self)}, filepath, kind="DataProto", version=FORMAT_VERSION)

    @staticmethod
    def load_from_disk(filepath: str | os.PathLike[str]) -> DataProto:
        content = serialization.load(filepath, kind="DataProto", version=FORMAT_VERSION)
        batch = TensorDict(content["batch"], batch_size=[content["rows"]]) if content["batch"] else None
        return DataProto(batch, content["non_tensor_batch"], content["meta_info"])

    def __reduce__(self) -> tuple[Any, ...]:
        # Between processes no padding travels, whatever was made dense meanwhile.
        tensors = {key: columns.compact(column, self._fills.get(key, 0)) for key, column in self.tensor_columns.items()}
        return type(self).from_dict, (tensors, self.non_tensor_batch, self.meta_info)


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """With its first rows repeated up to a multiple of `size_divisor`, and how many those are. No call needs this."""
    extra = -len(data) % size_divisor
    return (data[np.arange(len(data) + extra) % len(data)] if extra else data), extra


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    return data[:-pad_size] if pad_size else data


def _check_rows(named: Sequence[tuple[str, Any]]) -> None:
    for key, column in named:
        if getattr(column, "ndim", 1) == 0:
            raise ValueError(f"Column {key!r} is a scalar; it needs one entry a row.")
        if len(column) != len(named[0][1]):
            raise ValueError(f"Column {key!r} has {len(column)} rows, but {named[0][0]!r} has {len(named[0][1])}.")


def _by_kind(held: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays = {key: column for key, column in held.items() if isinstance(column, np.ndarray)}
    return {key: column for key, column in held.items() if key not in arrays}, arrays


def _as_array(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else np.fromiter(value, dtype=object, count=len(value))


def _listed(keys: str | Iterable[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def _present(source: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    return {key: source[key] for key in (source if keys is None else _listed(keys)) if key in source}


def _pick(source: Mapping[str, Any], keys: Keys, also: Sequence[str] = ()) -> dict[str, Any]:
    keys = list(source) if keys is None else _listed(keys)
    if missing := [key for key in keys if key not in source]:
        raise KeyError(f"The batch has no {missing[0]!r}; it has {[*also, *source]}.")
    return _present(source, keys)


def _same(a: Any, b: Any) -> bool:
    """Deep equality in which NaN equals NaN."""
    if a is b:
        return True
    a, b = (value.to_dict() if isinstance(value, TensorDictBase) else columns.dense(value) for value in (a, b))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and _same(a.tolist(), b.tolist())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray):
        return False
    return bool(a == b or (a != a and b != b))
