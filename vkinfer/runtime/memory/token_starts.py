"""Works out, before a call, whether GroupQueryAttention would write new tokens over the past in its KV cache.

That happens for a padded batch, and when the caller rewinds a sequence. The KV cache must then be copied first, since a
call never changes its feeds. The position at which each sequence's new tokens start is integer arithmetic on a few
feeds, so the host computes it with the primitives' NumPy references, without waiting for the run.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from vkinfer.compiler.rewrites.rebuild import eliminate_duplicates, runtime_values
from vkinfer.core.dtypes import Array, is_float
from vkinfer.core.elementwise import FUNCTIONS, Map
from vkinfer.core.errors import IndexingError
from vkinfer.core.graph import Value, walk
from vkinfer.core.shape_tensor import SIZE_DTYPES, ShapeTensor
from vkinfer.core.symbolic import is_symbolic
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.ops.views import Reshape
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray

_Instruction: TypeAlias = Callable[[Mapping[Value, Array], Mapping[int, int]], Array]
"""Computes one value, given the values computed so far and the call's symbolic sizes."""


def is_host_computable(starts: Value, is_operand: Callable[[Value], bool]) -> bool:
    """Tell whether a value is integer arithmetic on a call's operands and sizes."""
    return all(not is_float(x.dtype) and (x.op is not None or is_operand(x)) for x in runtime_values([starts]))


class TokenStarts:
    """Computes the `starts` operands of some `CompactKV` values on the host.

    `feeds` gives each input's index among a call's operands. A call must give values for the symbolic `sizes`.
    """

    def __init__(self, compacted: Sequence[Value], feeds: Mapping[Value, int]) -> None:
        roots, computed = eliminate_duplicates([value.inputs[1] for value in compacted])
        past_lengths = [value.op.first for value in compacted if isinstance(value.op, CompactKV)]
        self._checks = list(dict.fromkeys(zip(roots, past_lengths, strict=True)))
        order = walk(roots, lambda value: value.is_constant)
        self._constants = {value: value.numpy() for value in order if value.is_constant}
        self._feeds = {value: feeds[value] for value in order if value in feeds}
        self._program = [(value, _instruction(value)) for value in computed]
        attributes = [attribute for value in computed for attribute in _attributes(value.op)]
        self.sizes = [size for attribute in (*attributes, *past_lengths) for size in _sizes_in(attribute)]

    def all_append(self, operands: Sequence[AnyArray], sizes: Mapping[int, int]) -> bool:
        """Tell whether every sequence's new tokens go after the whole of its past."""
        arrays: dict[Value, Array] = self._constants.copy()
        for value, index in self._feeds.items():
            operand = operands[index]
            arrays[value] = operand.numpy() if isinstance(operand, DeviceArray) else operand
        try:
            with np.errstate(all="ignore"):
                for value, instruction in self._program:
                    arrays[value] = instruction(arrays, sizes)
        except IndexingError:
            return False  # The device reports the length that is out of range, with the name of its node.
        return all(min(arrays[starts].tolist()) >= _evaluated(past, sizes) for starts, past in self._checks)


def _instruction(value: Value) -> _Instruction:
    """Return a function that computes `value`. It runs in every decoder step, so the choices are made here, once."""
    op: Any = value.op
    inputs, dtype, attributes = value.inputs, value.dtype, _attributes(op)
    if isinstance(op, ShapeTensor):
        return lambda _, sizes: np.array(_evaluated(op.elements, sizes), dtype).reshape(op.shape)
    if any(map(_sizes_in, attributes)):

        def with_sizes(arrays: Mapping[Value, Array], sizes: Mapping[int, int]) -> Array:
            exact = type(op)(*_evaluated(attributes, sizes))
            return np.asarray(exact.reference(*map(arrays.get, inputs)), dtype)

        return with_sizes
    if isinstance(op, Reshape):
        return lambda arrays, _: arrays[inputs[0]].reshape(op.shape)
    compute = op.reference
    if isinstance(op, Map) and op.function in FUNCTIONS and all(x.dtype in SIZE_DTYPES for x in inputs):
        compute = FUNCTIONS[op.function]  # `Map.reference` would first widen the operands, which these do not need.
    return lambda arrays, _: np.asarray(compute(*map(arrays.get, inputs)), dtype)


def _attributes(op: Any) -> tuple[Any, ...]:
    """Return a primitive's attributes, in the order in which its constructor takes them."""
    return tuple(getattr(op, field.name) for field in dataclasses.fields(op))


def _sizes_in(attribute: Any) -> list[int]:
    return [size for size in (attribute if isinstance(attribute, tuple) else [attribute]) if is_symbolic(size)]


def _evaluated(attribute: Any, sizes: Mapping[int, int]) -> Any:
    """Replace the symbolic sizes in an attribute by this call's values."""
    if type(attribute) is tuple:
        return tuple([_evaluated(item, sizes) for item in attribute])
    return sizes[attribute] if is_symbolic(attribute) else attribute
