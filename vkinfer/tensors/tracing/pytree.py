"""Pytrees: nested tuples, lists and dictionaries whose leaves are tensors or arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vkinfer.tensors.array import Tensor


def is_container(item: Any) -> bool:
    """Say whether this is a tuple, a named tuple, a list or a dictionary."""
    return type(item) in (dict, list, tuple) or (isinstance(item, tuple) and hasattr(item, "_fields"))


def flatten(item: Any, leaves: list[Any], others: list[Any]) -> Any:
    """Append the tensors and arrays in `item` to `leaves`, and return a treespec that describes the nesting.

    All other values are kept in the treespec, and are also appended to `others`.
    """
    if isinstance(item, Tensor | np.ndarray):
        leaves.append(item)
        return None
    if not is_container(item):
        others.append(item)
        return (item,)
    keys, parts = (tuple(item), item.values()) if type(item) is dict else (None, item)
    return type(item), keys, [flatten(part, leaves, others) for part in parts]


def unflatten(treespec: Any, leaves: Iterator[Any]) -> Any:
    """Rebuild the structure that `flatten` took apart, with new leaves."""
    if treespec is None:
        return next(leaves)
    if len(treespec) == 1:
        return treespec[0]
    kind, keys, parts = treespec
    items = [unflatten(part, leaves) for part in parts]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)
