"""Works out, before a call, whether GroupQueryAttention would write new tokens over the past of its cache.

It does for a padded batch, and after a rewind. The cache must then be copied, since a call never changes its feeds.
Where each sequence's tokens start is integer arithmetic on a few feeds, so the host can tell without waiting.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkinfer.compiler.rewrites.rebuild import eliminate_duplicates
from vkinfer.core.dtypes import Array, is_float
from vkinfer.core.graph import Value, walk
from vkinfer.core.primitive import Primitive
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.symbolic import is_symbolic
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray


def follows_from(starts: Value, is_operand: Callable[[Value], bool]) -> bool:
    """Tell whether a value is integer arithmetic on a call's operands and sizes."""
    computed = [value for value in walk([starts], lambda value: value.is_constant) if not value.is_constant]
    return all(not is_float(value.dtype) and (value.op is not None or is_operand(value)) for value in computed)


class TokenStarts:
    """The starts of some `CompactKV` values, as a program for the host. It needs the values of `sizes`."""

    def __init__(self, settled: Sequence[Value], feeds: Mapping[Value, int]) -> None:
        roots, _ = eliminate_duplicates([value.inputs[1] for value in settled])
        firsts = [value.op.first for value in settled if isinstance(value.op, CompactKV)]
        self._checks = list(dict.fromkeys(zip(roots, firsts, strict=True)))
        order = walk(roots, lambda value: value.is_constant)
        self._constants = {value: value.numpy() for value in order if value.is_constant}
        self._feeds = {value: feeds[value] for value in order if value in feeds}
        self._steps = [(x, x.op, _sized_fields(x.op)) for x in order if x.op is not None and not x.is_constant]
        fields = [field for *_, sized in self._steps for field in sized.values()]
        self.sizes = [size for field in (*fields, *firsts) for size in _sizes_in(field)]

    def all_append(self, operands: Sequence[AnyArray], sizes: Mapping[int, int]) -> bool:
        """Tell whether every sequence's new tokens go after the whole of its past."""
        arrays: dict[Value, Array] = dict(self._constants)
        for value, place in self._feeds.items():
            operand = operands[place]
            arrays[value] = operand.numpy() if isinstance(operand, DeviceArray) else operand
        with np.errstate(all="ignore"):
            for value, op, sized in self._steps:
                own: Any = op
                if sized:
                    own = dataclasses.replace(own, **{name: _filled(field, sizes) for name, field in sized.items()})
                result = own.contents if isinstance(own, ShapeTensor) else own.reference(*map(arrays.get, value.inputs))
                arrays[value] = np.asarray(result).astype(value.dtype, copy=False)
        return all(min(arrays[starts].tolist()) >= _filled(first, sizes) for starts, first in self._checks)


def _sizes_in(field: Any) -> list[int]:
    return [size for size in (field if isinstance(field, tuple) else [field]) if is_symbolic(size)]


def _sized_fields(op: Primitive) -> dict[str, Any]:
    return {name: field for name, field in vars(op).items() if _sizes_in(field)}


def _filled(field: Any, sizes: Mapping[int, int]) -> Any:
    if isinstance(field, tuple):
        return tuple([_filled(item, sizes) for item in field])
    return sizes[field] if is_symbolic(field) else field
