"""The ways in which each primitive can be computed from parts of its operands."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from vkinfer.core.dtypes import accumulator
from vkinfer.core.graph import Value, apply, elementwise
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import Shape
from vkinfer.ops import cast, concat, full, invert, locate, matmul, reshape, slice_axis, where
from vkinfer.ops.convolution import Conv, Pool
from vkinfer.ops.gathering import WeightedGather, nearest_positions
from vkinfer.ops.indexing import CheckedIndices, Take, TakeWeights
from vkinfer.ops.linalg import Attention, DecodeAttention, MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.pointwise import widen
from vkinfer.ops.prologue_matmul import PrologueMatMul
from vkinfer.ops.quantized import EXTREMES, MinMax, QuantizedMatMul
from vkinfer.ops.reductions import Normalize, Reduce, Softmax, identity, reduce
from vkinfer.ops.scanning import Scan
from vkinfer.ops.scattering import InverseIndex
from vkinfer.ops.sorting import ArgSort
from vkinfer.ops.views import broadcast_to

Parts: TypeAlias = Sequence[tuple[int, int]]
"""Consecutive ranges, as start and stop, that cover an axis."""


@dataclass(frozen=True)
class Partition:
    """An axis of `length` along which a value can be divided. Each part needs only a share of those in `shrinks`."""

    length: int
    shrinks: Sequence[Value]
    rebuild: Callable[[Parts], Value]


PartitionRule = TypeVar("PartitionRule", bound=Callable[[Any, Value], Iterator[Partition]])

PARTITIONS: dict[type[Primitive], Callable[[Any, Value], Iterator[Partition]]] = {}


def partitions(*primitives: type[Primitive]) -> Callable[[PartitionRule], PartitionRule]:
    """Register the function that lists a primitive's cuts, cheapest first."""

    def register(rule: PartitionRule) -> PartitionRule:
        PARTITIONS.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _like(value: Value, inputs: Sequence[Value], shape: Shape) -> Value:
    assert value.op is not None
    return apply(value.op, inputs, value.dtype, shape)


def independent(value: Value, axis: int, operand_axes: Sequence[int | None]) -> Partition:
    """Cut an axis of the result, and with it the given axis of each operand. An operand with None stays whole."""
    pairs = list(zip(value.inputs, operand_axes, strict=True))

    def part(start: int, stop: int) -> Value:
        inputs = [x if along is None else slice_axis(x, along, start, stop) for x, along in pairs]
        return _like(value, inputs, _resized(value.shape, axis, stop - start))

    shrinks = [value, *(x for x, along in pairs if along is not None)]
    return _joined(value, axis, shrinks, part)


def broadcast_axis(operand: Value, result: Value, axis: int) -> int | None:
    """Return the operand's axis that lines up with the result's, or None if it is repeated along that."""
    own = axis - result.rank + operand.rank
    return own if own >= 0 and operand.shape[own] > 1 else None


def _joined(value: Value, axis: int, shrinks: Sequence[Value], part: Callable[[int, int], Value]) -> Partition:
    return Partition(value.shape[axis], shrinks, lambda parts: concat([part(*bounds) for bounds in parts], axis))


def _combined(
    value: Value, function: str, length: int, shrinks: Sequence[Value], part: Callable[[int, int], Value]
) -> Partition:
    """Cut an axis that the result lacks. `part` gives a partial result, which may have a wider dtype."""

    def rebuild(parts: Parts) -> Value:
        partials = [part(*bounds) for bounds in parts]
        return cast(functools.reduce(functools.partial(elementwise, function), partials), value.dtype)

    return Partition(length, shrinks, rebuild)


def _rewritten(value: Value, formula: Callable[[], Value]) -> Partition:
    """Divide nothing, but compute the value with other primitives, which are then cut in their own ways."""
    return Partition(2, value.inputs, lambda _: formula())


@partitions(Softmax, Normalize, ArgSort)
def _rows(_: Primitive, value: Value) -> Iterator[Partition]:
    for axis in range(value.rank - 1):
        yield independent(value, axis, [axis])


@partitions(Reduce)
def _reduce(op: Reduce, value: Value) -> Iterator[Partition]:
    (x,) = value.inputs

    def part(axis: int, start: int, stop: int) -> Value:
        share = slice_axis(x, axis, start, stop)
        return widen(share) if share.size == value.size else _like(value, [share], value.shape)

    for axis, length in enumerate(x.shape):
        if axis in op.axes:
            yield _combined(value, op.function, length, [x], functools.partial(part, axis))
        else:
            yield independent(value, axis, [axis])


@partitions(MatMul)
def _matmul(_: MatMul, value: Value) -> Iterator[Partition]:
    a, b = value.inputs
    for axis in range(value.rank - 2):
        yield independent(value, axis, [broadcast_axis(x, value, axis) for x in (a, b)])
    yield independent(value, value.rank - 2, [a.rank - 2, None])
    yield independent(value, value.rank - 1, [None, b.rank - 1])

    def part(start: int, stop: int) -> Value:
        return matmul(widen(slice_axis(a, -1, start, stop)), widen(slice_axis(b, -2, start, stop)))

    yield _combined(value, "add", a.shape[-1], [a, b], part)


@partitions(PackedMatMul)
def _packed(op: PackedMatMul, value: Value) -> Iterator[Partition]:
    x, packed, scales = value.inputs
    for axis in range(value.rank - 1):
        yield independent(value, axis, [axis, None, None])
    yield independent(value, value.rank - 1, [None, 0, 0])

    def part(start: int, stop: int) -> Value:
        lengths = (op.block, op.block * op.bits // 8, 1)
        shares = zip((x, packed, scales), (-1, 1, 1), lengths, strict=True)
        rows, *weights = (slice_axis(whole, axis, start * n, stop * n) for whole, axis, n in shares)
        return op.of(widen(rows), *weights)

    yield _combined(value, "add", scales.shape[1], value.inputs, part)


@partitions(PrologueMatMul)
def _prepared(op: PrologueMatMul, value: Value) -> Iterator[Partition]:
    """Leave it to the plain product, which then cuts its weights as it does for many rows."""
    yield _rewritten(value, lambda: op.formula(*value.inputs))


@partitions(QuantizedMatMul)
def _integer_product(op: QuantizedMatMul, value: Value) -> Iterator[Partition]:
    yield independent(value, 0, [0, *[None] * 5])
    yield independent(value, value.rank - 2, [value.rank - 2, None, *(0 if x.rank else None for x in value.inputs[2:])])
    yield independent(value, value.rank - 1, [None, None, *(1 if x.rank else None for x in value.inputs[2:])])
    # What is left is one image, or one line of weights, that is too large. The other primitives can cut those.
    yield _rewritten(value, lambda: op.formula(*value.inputs))


@partitions(MinMax)
def _extremes(_: MinMax, value: Value) -> Iterator[Partition]:
    bounds = [reshape(reduce(function, value.inputs[0]), (1, 1)) for function in ("minimum", "maximum")]
    repeated = reshape(broadcast_to(concat(bounds, 0), (2, EXTREMES // 2)), value.shape)
    yield _rewritten(value, lambda: repeated)


@partitions(Attention, DecodeAttention)
def _attention(_: Attention, value: Value) -> Iterator[Partition]:
    q, masks = value.inputs[0], value.inputs[3:]
    queries = value.rank - 2
    for axis in range(queries):
        yield independent(value, axis, [broadcast_axis(x, value, axis) for x in value.inputs])
    yield independent(value, queries, [q.rank - 2, None, None, *(broadcast_axis(x, value, queries) for x in masks)])


def _bands(op: Conv | Pool, value: Value, padding: float) -> Iterator[Partition]:
    """Cut the batch, and then each spatial axis. Neighbouring bands share the input that their windows overlap on."""
    x, *weights = value.inputs
    window = op.window

    def band(spatial: int, start: int, stop: int) -> Value:
        axis, stride = spatial + 1, window.strides[spatial]
        shape = _resized(value.shape, axis, stop - start)
        first = start * stride - window.before[spatial]
        end = first + (stop - start - 1) * stride + window.extents[spatial]
        low, high = max(first, 0), min(end, x.shape[axis])
        if low >= high:
            return full(shape, padding, value.dtype)
        before, after = _resized(window.before, spatial, low - first), _resized(window.after, spatial, end - high)
        banded = replace(op, window=replace(window, before=before, after=after))
        return apply(banded, [slice_axis(x, axis, low, high), *weights], value.dtype, shape)

    yield independent(value, 0, [0, *[None] * len(weights)])
    for spatial in range(len(window.size)):
        yield _joined(value, spatial + 1, [value, x], functools.partial(band, spatial))


@partitions(Pool)
def _pool(op: Pool, value: Value) -> Iterator[Partition]:
    yield from _bands(op, value, identity(op.function, value.dtype))
    yield independent(value, value.rank - 1, [value.rank - 1])


@partitions(Conv)
def _conv(op: Conv, value: Value) -> Iterator[Partition]:
    x, weights = value.inputs
    last, channels, filters = value.rank - 1, weights.shape[-1], weights.shape[0] // op.groups
    yield from _bands(op, value, 0)

    def some_groups(start: int, stop: int) -> Value:
        inputs = [
            slice_axis(x, last, start * channels, stop * channels),
            slice_axis(weights, 0, start * filters, stop * filters),
        ]
        shape = _resized(value.shape, last, (stop - start) * filters)
        return apply(replace(op, groups=stop - start), inputs, value.dtype, shape)

    def some_channels(start: int, stop: int) -> Value:
        inputs = [widen(slice_axis(operand, last, start, stop)) for operand in value.inputs]
        return apply(op, inputs, accumulator(value.dtype), value.shape)

    if op.groups > 1:
        yield Partition(
            op.groups, [value, x, weights], lambda parts: concat([some_groups(*part) for part in parts], last)
        )
    else:
        yield independent(value, last, [None, 0])
        yield _combined(value, "add", channels, [x, weights], some_channels)


@partitions(Take, TakeWeights)
def _take(op: Take, value: Value) -> Iterator[Partition]:
    table, indices = value.inputs
    length = table.shape[op.axis]

    def from_each_part(parts: Parts) -> Value:
        rows = (locate if op.checked else nearest_positions)(indices, length)
        chosen = reshape(rows, (*indices.shape, *[1] * (table.rank - op.axis - 1)))
        result, *later = (
            apply(type(op)(op.axis), [slice_axis(table, op.axis, start, stop), rows - start], value.dtype, value.shape)
            for start, stop in parts
        )
        for (start, _), taken in zip(parts[1:], later, strict=True):
            result = where(chosen >= start, taken, result)
        return result

    # A product's weights are cut between their columns, and the same parts serve here.
    for axis in range(0 if isinstance(op, TakeWeights) else op.axis):
        yield independent(value, axis, [axis, None])
    for axis in range(indices.rank):
        yield independent(value, op.axis + axis, [None, axis])
    # Weights are cut into columns once, on the host. For any other table that would be a copy in every run.
    columns = [independent(value, axis + indices.rank - 1, [axis, None]) for axis in range(op.axis + 1, table.rank)]
    by_rows = Partition(length, [table], from_each_part)
    yield from [*columns, by_rows] if table.is_constant else [by_rows, *columns]


@partitions(CheckedIndices)
def _locate(_: CheckedIndices, value: Value) -> Iterator[Partition]:
    for axis in range(value.rank):
        yield independent(value, axis, [axis])


@partitions(WeightedGather)
def _blend(op: WeightedGather, value: Value) -> Iterator[Partition]:
    table, indices, weights = value.inputs

    def part(start: int, stop: int) -> Value:
        share = widen(slice_axis(table, op.axis, start, stop))
        return apply(op, [share, indices - start, weights], share.dtype, value.shape)

    for axis in range(value.rank):
        yield independent(value, axis, [None, 0, 0] if axis == op.axis else [axis, None, None])
    yield _combined(value, op.function, table.shape[op.axis], [table], part)


@partitions(Scan)
def _scan(op: Scan, value: Value) -> Iterator[Partition]:
    x, *labels = value.inputs

    def with_carries(parts: Parts) -> Value:
        """Start each part from the last result of the one before."""
        results: list[Value] = []
        for start, stop in parts:
            carry = [slice_axis(results[-1], op.axis, -1, None)] if results else []
            elements = concat([*carry, slice_axis(x, op.axis, start, stop)], op.axis)
            inputs = [elements, *(slice_axis(vector, 0, start - len(carry), stop) for vector in labels)]
            results.append(slice_axis(_like(value, inputs, elements.shape), op.axis, len(carry), None))
        return concat(results, op.axis)

    for axis in range(value.rank):
        if axis != op.axis:
            yield independent(value, axis, [axis, *[None] * len(labels)])
    # With its carry, a part of two elements would be as long as the whole.
    if x.shape[op.axis] > 2:
        yield Partition(x.shape[op.axis], [value, *value.inputs], with_carries)


@partitions(InverseIndex)
def _invert(op: InverseIndex, value: Value) -> Iterator[Partition]:
    (targets,) = value.inputs

    def some_positions(start: int, stop: int) -> Value:
        found = invert(slice_axis(targets, 0, start, stop), op.length)
        return where(found < 0, -1, found + start)

    yield _joined(value, 0, [value], lambda start, stop: invert(targets - start, stop - start))
    yield _combined(value, "maximum", targets.size, [targets], some_positions)
