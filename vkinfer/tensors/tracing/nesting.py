"""Takes tensors out of nested tuples, lists and dictionaries, and puts others in their places."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vkinfer.tensors.array import Tensor


def is_nest(item: Any) -> bool:
    """Say whether this is a tuple, a named tuple, a list or a dictionary."""
    return type(item) in (dict, list, tuple) or (isinstance(item, tuple) and hasattr(item, "_fields"))


def flatten(item: Any, leaves: list[Any], others: list[Any]) -> Any:
    """Move the tensors and arrays to `leaves`, and return the form that is left. `others` gets all else in it."""
    if isinstance(item, Tensor | np.ndarray):
        leaves.append(item)
        return None
    if not is_nest(item):
        others.append(item)
        return (item,)
    keys, parts = (tuple(item), item.values()) if type(item) is dict else (None, item)
    return type(item), keys, [flatten(part, leaves, others) for part in parts]


def rebuild(form: Any, leaves: Iterator[Any]) -> Any:
    """Return what `flatten` took apart, with other leaves."""
    if form is None:
        return next(leaves)
    if len(form) == 1:
        return form[0]
    kind, keys, parts = form
    items = [rebuild(part, leaves) for part in parts]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)
