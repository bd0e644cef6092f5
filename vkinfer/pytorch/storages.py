"""Asks PyTorch who else could write to a tensor's memory, and takes parameters out of mapped files."""

import gc
from collections.abc import Sequence
from typing import Any

import torch

_MARKED_BYTES = 1024
"""A parameter up to this size is as quick to compare as to ask for its mark."""

address_of = torch.Tensor.const_data_ptr
is_marked = torch._C._is_cow_tensor


def has_aliases(tensor: Any) -> bool:
    """Tell whether the storage has users besides its Python object, this tensor, and this tensor's base."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2 + (tensor._base is not None))


def may_change_unseen(tensor: Any) -> bool:
    """PyTorch stops a storage from being resized once NumPy has seen it, and an array holds an alias."""
    return not is_marked(tensor) or (not tensor.untyped_storage().resizable() and has_aliases(tensor))


def copy_out_of_files(tensors: Sequence[Any]) -> None:
    """Give memory of their own to parameters that lie in private mappings of files, which cannot be marked.

    safetensors and `torch.load` cut their storages from that of the whole file, which only the garbage collector can
    still find. PyTorch calls any mapping shared, but names the file only if writes reach it.
    """
    parameters = [x for x in tensors if is_worth_marking(x) and not (is_marked(x) or has_aliases(x))]
    storages = [s for x in parameters if not (s := x.untyped_storage()).resizable()]
    found = [x for x in gc.get_objects() if type(x) is torch.UntypedStorage] if storages else []
    private = [x for x in found if x.device.type == "cpu" and x.is_shared() and x.filename is None]
    files = [range(start_of(x) + 1, start_of(x) + x.nbytes()) for x in private]
    for storage in storages:
        if any(start_of(storage) in file for file in files):
            storage._swap_data_ptr_(storage.clone())


def start_of(storage: Any) -> int:
    """`data_ptr` would count as a write."""
    return int(address_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)))


def is_worth_marking(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.nbytes > _MARKED_BYTES
