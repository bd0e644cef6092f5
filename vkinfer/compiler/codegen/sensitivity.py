"""Finds the values of a float32 graph that float16 precision must leave in float32.

float16 saves time only for values that lead into a matmul. It has too few digits for coordinates and angles, and too
little range for quantities that may be tiny, such as a quiet sound's spectrum. These rules find such values from the
graph alone. Values that are too large are found at run time (see runtime/errors/overflow.py), and are listed in
`Target.fallback`.

A primitive that is not named here needs no entry: its operands stay in float32 whenever they may be tiny.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vkinfer.compiler.rewrites.rebuild import runtime_values
from vkinfer.core.dtypes import is_float
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.kernels.base.task import Float32Fallback
from vkinfer.ops.attention.primitive import Attention
from vkinfer.ops.convolution import Conv, Pool
from vkinfer.ops.creation import Concat
from vkinfer.ops.gathering import WeightedGather
from vkinfer.ops.grid_sampling import GridSample
from vkinfer.ops.indexing import Take
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.nms import NMS
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.prologue_matmul import PrologueMatMul
from vkinfer.ops.quantized import QuantizedMatMul
from vkinfer.ops.reductions import Normalize, Reduce, Softmax
from vkinfer.ops.regions import RoiAlign
from vkinfer.ops.scanning import Scan
from vkinfer.ops.subpixel import SubpixelConv
from vkinfer.ops.trees import TreeWalk
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose, Windows

SMALL_K = 32
"""A matmul with K up to this is taken for geometry, such as a rotation, and is too small to gain from float16."""
NEGLIGIBLE = 2.0**-8
"""Adding less than this, as an epsilon does, leaves a tiny value tiny. Dividing by less magnifies it."""
TINY_EPSILON = 1e-8
"""A norm with a smaller epsilon magnifies inputs that float16 has flushed to zero."""
_MAX_READ = 1 << 16
"""Constants with more elements than this are not inspected, to keep planning fast."""

_MATMULS = (MatMul, Conv, SubpixelConv, Attention, PackedMatMul, PrologueMatMul, QuantizedMatMul)
"""The primitives that are built on a matmul, and so run faster on float16 operands."""
_VIEWS = (Broadcast, Reshape, Slice, Transpose, Windows)
_SAMPLERS = (GridSample, RoiAlign, WeightedGather)
"""The primitives whose operands after the first say where to sample it."""
_KNOWN = (*_MATMULS, *_VIEWS, CompactKV, Concat, Map, Normalize, Pool, Reduce, Scan, Softmax, Take, *_SAMPLERS)
"""The primitives that these rules understand. Any other may hide a division or a root, and is treated as one."""
_NEED_DIGITS = frozenset({"floor", "ceil", "round", "remainder", "fmod", "sin", "cos", "tan"})
_SUMS = frozenset({"add", "subtract", "minimum", "maximum", "where"})
_NEAR_ONE_AT_ZERO = frozenset({"log", "cos", "acos", "cosh", "acosh", "sign"})
_BOUNDED = frozenset({"tanh", "sigmoid", "erf", "sin", "cos", "atan", "log", "sign"})


class Sensitive(NamedTuple):
    """The values that are `stored` in float32, and those that are `computed` as in float32 precision."""

    stored: frozenset[Value] = frozenset()
    computed: frozenset[Value] = frozenset()


class _Scale(IntEnum):
    """How close to zero all of a tensor's elements may be at once. Higher members may be closer."""

    ORDINARY = 0  # A bias or a norm has set their size.
    SMALL = 1  # They are squares or exponentials of ordinary values.
    INPUT = 2  # They shrink with the graph's inputs.
    SQUARED = 3  # They shrink with the square of the inputs.


def sensitive_values(roots: Sequence[Value], fallback: Float32Fallback) -> Sensitive:
    """Apply all the rules to the graph of `roots`."""
    order = runtime_values(roots)
    exact = _upstream([x for value in order for x in _needing_digits(value)], lambda value: not _is_large_matmul(value))
    large_matmuls = set(filter(_is_large_matmul, exact))
    large, reading_large = _overflowing(order, fallback)
    return Sensitive(
        frozenset(_after_last_matmul(order) | exact | large),
        frozenset(exact - large_matmuls | _magnified(order) | reading_large),
    )


def _function(value: Value) -> str:
    return value.op.function if isinstance(value.op, Map) else ""


def _norm(value: Value) -> Normalize | None:
    op = value.op.norm if isinstance(value.op, PrologueMatMul) else value.op
    return op if isinstance(op, Normalize) else None


def _upstream(values: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
    """Return the floats among `values` and their ancestors. The search continues past a value if `passes` holds."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found and is_float(value.dtype):
            found.add(value)
            if not value.is_constant and passes(value):
                pending += value.inputs
    return found


def _after_last_matmul(order: Sequence[Value]) -> set[Value]:
    """Return the results that lead to no matmul, such as a detector's decoding of its boxes."""
    operands = [x for value in order if isinstance(value.op, _MATMULS) for x in value.inputs]
    leading = _upstream(operands, lambda _: True)
    return {value for value in order if value not in leading and not isinstance(value.op, _VIEWS)}


def _needing_digits(value: Value) -> Sequence[Value]:
    """Return the operands that are coordinates, angles, masks, or features that trees compare."""
    if isinstance(value.op, Map):
        to_index = value.op.function == "cast" and value.dtype.kind in "iu" and value.dtype.itemsize > 1
        return value.inputs if to_index or value.op.function in _NEED_DIGITS else ()
    if isinstance(value.op, Attention):
        return value.inputs[3:]
    if isinstance(value.op, _SAMPLERS):
        return value.inputs[1:]
    return value.inputs if isinstance(value.op, NMS | TreeWalk) else ()


def _is_large_matmul(value: Value) -> bool:
    """Tell whether a value is a matmul whose K is large enough to gain from float16."""
    if value.is_constant or not isinstance(value.op, _MATMULS):
        return False
    if isinstance(value.op, Conv):
        return math.prod(value.inputs[1].shape[1:]) > SMALL_K
    return not isinstance(value.op, MatMul) or value.inputs[0].shape[-1] > SMALL_K


def _magnified(order: Sequence[Value]) -> set[Value]:
    """Return the values that may be tiny, and whose error a later logarithm, division or the like would magnify."""
    scales: dict[Value, _Scale] = {}
    magnified: list[Value] = []
    for value in order:
        if not is_float(value.dtype):
            continue
        if scale := _scale(value, scales):
            scales[value] = scale
        if scale == _Scale.SQUARED:
            magnified.append(value)
        if not scales.keys().isdisjoint(value.inputs):
            magnified += _magnifies(value)
    return _upstream(magnified, scales.__contains__) & scales.keys()


def _magnifies(value: Value) -> Sequence[Value]:
    """Return the operands in which a small absolute error causes a large error in the result."""
    function, norm = _function(value), _norm(value)
    if not isinstance(value.op, _KNOWN):
        return value.inputs
    if function in ("log", "sqrt", "power", "sign") or (norm and norm.epsilon < TINY_EPSILON):
        return value.inputs[:1]
    if function == "divide":
        return value.inputs if not value.inputs[1].is_constant or _is_negligible(value.inputs[1]) else ()
    if function == "multiply" and any((_largest(x) or 0) > 1 / NEGLIGIBLE for x in value.inputs):
        return value.inputs
    return ()


def _scale(value: Value, scales: dict[Value, _Scale]) -> _Scale:
    op, function = value.op, _function(value)
    if op is None:
        return _Scale.INPUT
    if function in ("exp", "sigmoid") or isinstance(op, Softmax):
        return _Scale.SMALL
    operands = [scales.get(x, _Scale.ORDINARY) for x in value.inputs]
    if function == "power" or (function == "multiply" and value.inputs[0] is value.inputs[1]):
        return _Scale.SQUARED if operands[0] >= _Scale.INPUT else _Scale.SMALL
    if not any(operands) or function in _NEAR_ONE_AT_ZERO or _norm(value):
        return _Scale.ORDINARY
    if function in _SUMS or isinstance(op, Concat):
        terms = zip(value.inputs, operands, strict=True)
        return min(scale for x, scale in terms if is_float(x.dtype) and not _is_negligible(x))
    if function == "divide":
        return operands[0] if operands[1] < _Scale.INPUT else _Scale.ORDINARY
    if function == "sqrt":
        return min(operands[0], _Scale.INPUT)
    return operands[2] if isinstance(op, Attention) else max(operands)


def _largest(value: Value) -> float | None:
    """Return the greatest magnitude in a constant that is quick to read."""
    while isinstance(value.op, Broadcast):
        value = value.inputs[0]
    return float(np.abs(value.numpy()).max()) if value.is_constant and 0 < value.size <= _MAX_READ else None


def _is_negligible(value: Value) -> bool:
    largest = _largest(value)
    return largest is not None and largest < NEGLIGIBLE


def _overflowing(order: Sequence[Value], fallback: Float32Fallback) -> tuple[set[Value], set[Value]]:
    """Return the values that overflowed or inherit the magnitude of one that did, and the matmuls that read them."""
    large: set[Value] = set()
    readers: set[Value] = set()
    for value in order if fallback.stored or fallback.computed else ():
        bounded = _function(value) in _BOUNDED or isinstance(value.op, Softmax) or _norm(value)
        follows = not (bounded or large.isdisjoint(value.inputs))
        is_matmul = isinstance(value.op, _MATMULS)
        if value.origin in fallback.computed or (follows and is_matmul):
            readers.add(value)
        if is_float(value.dtype) and (value.origin in fallback.stored or (follows and not is_matmul)):
            large.add(value)
    return large, readers
