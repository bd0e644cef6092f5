"""Turns a module's tensors into constants, and notices when their contents change.

A tensor's version counts most writes, but not those through `.data`. So a large parameter's storage is also marked
copy-on-write, with no second owner. That copies nothing, and PyTorch clears the mark whenever it hands out a pointer to
write through. Any sign of a write leads to a checksum, so a false alarm costs no upload. A weight that is not marked,
or that a NumPy array may still share, is read whole in every call.

Buffers are not marked, because models resize them, and PyTorch 2.13 cannot write to a storage that was resized while
it was marked.
"""

import itertools
import operator
import threading
import warnings
import weakref
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from vkinfer.core.dtypes import Array, is_float
from vkinfer.core.errors import PerformanceWarning, StateError
from vkinfer.core.graph import Value, weight
from vkinfer.core.stored import stored
from vkinfer.pytorch.arrays import array_of
from vkinfer.pytorch.storages import (
    address_of,
    copy_out_of_files,
    has_aliases,
    is_marked,
    is_worth_marking,
    may_change_unseen,
    start_of,
)

_COPIED_BYTES = 1 << 20
"""A weight that is read in every call is compared with a copy up to this size, and beyond it with its checksum."""
SLOW_BYTES = 16 << 20
"""Reading more than this in every call gives a warning."""
_STORED_BYTES = 1 << 16
"""The host keeps no copy of a weight this large once the device has it."""

_version_of = operator.attrgetter("_version")


class _Epoch:
    """Changes whenever a sign of a write is wiped out, or an address may be reused. Every `Watch` then looks again."""

    _numbers = itertools.count(1)
    current = 0

    @classmethod
    def advance(cls) -> None:
        cls.current = next(cls._numbers)


def _versions(tensors: Sequence[Any]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:  # A tensor that was made in inference mode has no version.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _in_memory_order(array: Array) -> Array:
    return array.transpose(np.argsort(array.strides, kind="stable")[::-1])


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ravel(_in_memory_order(array)).view(np.uint8).data)


def _fingerprint(array: Array) -> bytes | int:
    return array.tobytes("A") if array.nbytes <= _COPIED_BYTES else _checksum(array)


class _Weight:
    """The contents that a tensor had at one time, as a constant. It does not keep the tensor alive."""

    def __init__(self, tensor: Any, checksum: int) -> None:
        self.checksum = checksum
        self.signs: object = None
        """What told of writes when the checksum last held. None means that it must be computed again."""
        self.memory = array_of(tensor, owning=False)
        self._storage, self.address = weakref.ref(tensor.untyped_storage()), address_of(tensor)
        self._offset = tensor.storage_offset() * tensor.element_size()
        self.value = self._constant()

    def _constant(self) -> Value:
        if self.memory.nbytes < _STORED_BYTES or not is_float(self.memory.dtype):
            return weight(self.memory.copy())
        return stored(self._read, self.memory.dtype, self.memory.shape)

    def _read(self) -> Array:
        storage = self._storage()
        if storage is not None and start_of(storage) + self._offset == self.address:
            copy = self.memory.copy(order="K")
            if _checksum(copy) == self.checksum:
                return copy
        self.signs = None
        _Epoch.advance()
        raise StateError("a weight changed while it was in use, or in a way that PyTorch does not record: call again")


@dataclass
class _Storage:
    """The weights that lie in one storage."""

    was_marked: bool = False
    can_be_marked: bool = True
    weights: dict[Hashable, _Weight] = field(default_factory=dict)

    def renew_mark(self, tensor: Any) -> None:
        """Mark the storage through one of its tensors. If an earlier mark is gone, all its weights are in doubt."""
        if not is_marked(tensor):
            if self.was_marked:
                for known in self.weights.values():
                    known.signs = None
                _Epoch.advance()
            if self.can_be_marked and is_worth_marking(tensor):
                try:
                    torch._lazy_clone(tensor.detach())
                except RuntimeError:  # The memory is NumPy's or another process's too.
                    self.can_be_marked = False
        self.was_marked = is_marked(tensor)


_STORAGES: "weakref.WeakKeyDictionary[Any, _Storage]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def _current_weight(tensor: Any) -> _Weight:
    """Return the same weight for as long as the tensor's contents stay the same, whichever graph asks."""
    storage = tensor.untyped_storage()
    if storage not in _STORAGES:
        _STORAGES[storage] = _Storage()
        weakref.finalize(storage, _Epoch.advance).atexit = False
    record = _STORAGES[storage]
    record.renew_mark(tensor)
    layout = tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
    known, contents = record.weights.get(layout), array_of(tensor)
    signs = None if may_change_unseen(tensor) else (address_of(tensor), *_versions([tensor]))
    if known is None or signs is None or known.signs != signs:
        checksum = _checksum(contents)
        if known is None or (known.checksum, known.address) != (checksum, address_of(tensor)):
            known = record.weights[layout] = _Weight(tensor, checksum)
            _Epoch.advance()
        known.signs = signs
    return known


class Watch:
    """The constants for some tensors, and a quick test of whether they still stand for them."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        with _LOCK:
            copy_out_of_files([tensor for tensor in tensors if tensor.untyped_storage() not in _STORAGES])
            weights = [_current_weight(tensor) for tensor in tensors]
            self._epoch = _Epoch.current
        self.values = [weight.value for weight in weights]
        self._read = [weight.memory for weight in weights if weight.signs is None]
        self._signs, self._contents = self._signs_of(tensors), list(map(_fingerprint, self._read))
        self._aliased = [n for n, weight in enumerate(weights) if weight.signs is None and is_marked(tensors[n])]
        if (nbytes := sum(array.nbytes for array in self._read)) > SLOW_BYTES:
            warnings.warn(
                f"every call reads {nbytes >> 20} MiB of weights, which are buffers or share their memory with NumPy, "
                "a state dict or another process, to see whether they have changed. A parameter is spared that once "
                "its memory is its own: parameter.data = parameter.data.clone()",
                PerformanceWarning,
                stacklevel=2,
            )

    def is_quiet(self, tensors: Sequence[Any]) -> bool:
        """Tell whether these are still those tensors, with no sign of a write. If not, a new `Watch` finds out more."""
        # The arrays do not hold their memory, so they are read only once the addresses have matched.
        return (
            self._epoch == _Epoch.current
            and self._signs == self._signs_of(tensors)
            and all(has_aliases(tensors[n]) for n in self._aliased)
            and self._contents == list(map(_fingerprint, self._read))
        )

    @staticmethod
    def _signs_of(tensors: Sequence[Any]) -> object:
        return list(map(address_of, tensors)), _versions(tensors), list(map(is_marked, tensors))
