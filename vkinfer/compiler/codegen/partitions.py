"""The partition rules of the standard primitives: the ways to compute each from slices of its operands.

A kernel module may also register a rule for its own primitive. See `vkinfer.kernels.base.registry`.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from vkinfer.core.dtypes import accumulator
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.kernels.base.partitioning import (
    Partition,
    Parts,
    broadcast_axis,
    concatenated,
    decomposed,
    independent,
    reapplied,
    reduced,
    resized,
)
from vkinfer.kernels.base.registry import partition_rule
from vkinfer.ops import check_indices, concat, full, invert, matmul, reshape, slice_axis, where
from vkinfer.ops.convolution import Conv, Pool
from vkinfer.ops.gathering import WeightedGather, nearest_positions
from vkinfer.ops.indexing import CheckedIndices, Take, TakeWeights
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.pointwise import widen
from vkinfer.ops.prologue_matmul import PrologueMatMul
from vkinfer.ops.quantized import MIN_MAX_PARTIALS, MinMax, QuantizedMatMul
from vkinfer.ops.reductions import Normalize, Reduce, Softmax, identity, reduce
from vkinfer.ops.scanning import Scan
from vkinfer.ops.scattering import InverseIndex
from vkinfer.ops.sorting import ArgSort
from vkinfer.ops.subpixel import SubpixelConv
from vkinfer.ops.views import broadcast_to


@partition_rule(Softmax, Normalize, ArgSort)
def _rows(_: Primitive, value: Value) -> Iterator[Partition]:
    for axis in range(value.rank - 1):
        yield independent(value, axis, [axis])


@partition_rule(Reduce)
def _reduce(op: Reduce, value: Value) -> Iterator[Partition]:
    (x,) = value.inputs

    def part(axis: int, start: int, stop: int) -> Value:
        piece = slice_axis(x, axis, start, stop)
        return widen(piece) if piece.size == value.size else reapplied(value, [piece], value.shape)

    for axis, length in enumerate(x.shape):
        if axis in op.axes:
            yield reduced(value, op.function, length, [x], functools.partial(part, axis))
        else:
            yield independent(value, axis, [axis])


@partition_rule(MatMul)
def _matmul(_: MatMul, value: Value) -> Iterator[Partition]:
    a, b = value.inputs
    for axis in range(value.rank - 2):
        yield independent(value, axis, [broadcast_axis(x, value, axis) for x in (a, b)])
    yield independent(value, value.rank - 2, [a.rank - 2, None])
    yield independent(value, value.rank - 1, [None, b.rank - 1])

    def part(start: int, stop: int) -> Value:
        return matmul(widen(slice_axis(a, -1, start, stop)), widen(slice_axis(b, -2, start, stop)))

    yield reduced(value, "add", a.shape[-1], [a, b], part)


@partition_rule(PackedMatMul)
def _packed_matmul(op: PackedMatMul, value: Value) -> Iterator[Partition]:
    x, packed, scales = value.inputs
    for axis in range(value.rank - 1):
        yield independent(value, axis, [axis, None, None])
    yield independent(value, value.rank - 1, [None, 0, 0])

    def part(start: int, stop: int) -> Value:
        lengths = (op.span, op.span * op.bits // 8, 1)
        pieces = zip((x, packed, scales), (-1, 1, 1), lengths, strict=True)
        rows, *weights = (slice_axis(whole, axis, start * n, stop * n) for whole, axis, n in pieces)
        return op.of(widen(rows), *weights)

    yield reduced(value, "add", scales.shape[1], value.inputs, part)


@partition_rule(PrologueMatMul)
def _prologue_matmul(op: PrologueMatMul, value: Value) -> Iterator[Partition]:
    """Fall back on the plain matmul, which partitions its weights in the same way as it does for many rows."""
    yield decomposed(value, lambda: op.formula(*value.inputs))


@partition_rule(QuantizedMatMul)
def _quantized_matmul(op: QuantizedMatMul, value: Value) -> Iterator[Partition]:
    yield independent(value, 0, [0, *[None] * 5])
    yield independent(value, value.rank - 2, [value.rank - 2, None, *(0 if x.rank else None for x in value.inputs[2:])])
    yield independent(value, value.rank - 1, [None, None, *(1 if x.rank else None for x in value.inputs[2:])])
    # If a single image or filter is still too large, the primitives of the formula can partition it.
    yield decomposed(value, lambda: op.formula(*value.inputs))


@partition_rule(MinMax)
def _min_max(_: MinMax, value: Value) -> Iterator[Partition]:
    bounds = [reshape(reduce(function, value.inputs[0]), (1, 1)) for function in ("minimum", "maximum")]
    repeated = reshape(broadcast_to(concat(bounds, 0), (2, MIN_MAX_PARTIALS // 2)), value.shape)
    yield decomposed(value, lambda: repeated)


def _bands(op: Conv | Pool, value: Value, padding: float) -> Iterator[Partition]:
    """Partition the batch, and then each spatial axis. Neighbouring bands both read the input where windows overlap."""
    x, *weights = value.inputs
    window = op.window

    def band(spatial: int, start: int, stop: int) -> Value:
        axis, stride = spatial + 1, window.strides[spatial]
        shape = resized(value.shape, axis, stop - start)
        first = start * stride - window.before[spatial]
        end = first + (stop - start - 1) * stride + window.extents[spatial]
        low, high = max(first, 0), min(end, x.shape[axis])
        if low >= high:
            return full(shape, padding, value.dtype)
        before, after = resized(window.before, spatial, low - first), resized(window.after, spatial, end - high)
        banded = replace(op, window=replace(window, before=before, after=after))
        return apply(banded, [slice_axis(x, axis, low, high), *weights], value.dtype, shape)

    yield independent(value, 0, [0, *[None] * len(weights)])
    for spatial in range(len(window.size)):
        yield concatenated(value, spatial + 1, [value, x], functools.partial(band, spatial))


@partition_rule(Pool)
def _pool(op: Pool, value: Value) -> Iterator[Partition]:
    yield from _bands(op, value, identity(op.function, value.dtype))
    yield independent(value, value.rank - 1, [value.rank - 1])


@partition_rule(Conv)
def _conv(op: Conv, value: Value) -> Iterator[Partition]:
    x, weights = value.inputs
    last, channels, filters = value.rank - 1, weights.shape[-1], weights.shape[0] // op.groups
    yield from _bands(op, value, 0)

    def some_groups(start: int, stop: int) -> Value:
        inputs = [
            slice_axis(x, last, start * channels, stop * channels),
            slice_axis(weights, 0, start * filters, stop * filters),
        ]
        shape = resized(value.shape, last, (stop - start) * filters)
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
        yield reduced(value, "add", channels, [x, weights], some_channels)


@partition_rule(SubpixelConv)
def _subpixel_conv(op: SubpixelConv, value: Value) -> Iterator[Partition]:
    yield independent(value, 0, [0, None])
    yield decomposed(value, lambda: op.formula(*value.inputs))


@partition_rule(Take, TakeWeights)
def _take(op: Take, value: Value) -> Iterator[Partition]:
    table, indices = value.inputs
    length = table.shape[op.axis]

    def from_each_part(parts: Parts) -> Value:
        rows = (check_indices if op.checked else nearest_positions)(indices, length)
        chosen = reshape(rows, (*indices.shape, *[1] * (table.rank - op.axis - 1)))
        result, *later = (
            apply(type(op)(op.axis), [slice_axis(table, op.axis, start, stop), rows - start], value.dtype, value.shape)
            for start, stop in parts
        )
        for (start, _), taken in zip(parts[1:], later, strict=True):
            result = where(chosen >= start, taken, result)
        return result

    # A matmul partitions its weights by columns. TakeWeights does the same, so that both use the same uploads.
    for axis in range(0 if isinstance(op, TakeWeights) else op.axis):
        yield independent(value, axis, [axis, None])
    for axis in range(indices.rank):
        yield independent(value, op.axis + axis, [None, axis])
    # A constant table is split into columns once, on the host. Any other table would be copied in every run.
    columns = [independent(value, axis + indices.rank - 1, [axis, None]) for axis in range(op.axis + 1, table.rank)]
    by_rows = Partition(length, [table], from_each_part)
    yield from [*columns, by_rows] if table.is_constant else [by_rows, *columns]


@partition_rule(CheckedIndices)
def _checked_indices(_: CheckedIndices, value: Value) -> Iterator[Partition]:
    for axis in range(value.rank):
        yield independent(value, axis, [axis])


@partition_rule(WeightedGather)
def _weighted_gather(op: WeightedGather, value: Value) -> Iterator[Partition]:
    table, indices, weights = value.inputs

    def part(start: int, stop: int) -> Value:
        piece = widen(slice_axis(table, op.axis, start, stop))
        return apply(op, [piece, indices - start, weights], piece.dtype, value.shape)

    for axis in range(value.rank):
        yield independent(value, axis, [None, 0, 0] if axis == op.axis else [axis, None, None])
    yield reduced(value, op.function, table.shape[op.axis], [table], part)


@partition_rule(Scan)
def _scan(op: Scan, value: Value) -> Iterator[Partition]:
    x, *labels = value.inputs

    def with_carries(parts: Parts) -> Value:
        """Start each part from the last result of the part before it."""
        results: list[Value] = []
        for start, stop in parts:
            carry = [slice_axis(results[-1], op.axis, -1, None)] if results else []
            elements = concat([*carry, slice_axis(x, op.axis, start, stop)], op.axis)
            inputs = [elements, *(slice_axis(vector, 0, start - len(carry), stop) for vector in labels)]
            results.append(slice_axis(reapplied(value, inputs, elements.shape), op.axis, len(carry), None))
        return concat(results, op.axis)

    for axis in range(value.rank):
        if axis != op.axis:
            yield independent(value, axis, [axis, *[None] * len(labels)])
    # With its carry, a part of two elements would be as long as the whole.
    if x.shape[op.axis] > 2:
        yield Partition(x.shape[op.axis], [value, *value.inputs], with_carries)


@partition_rule(InverseIndex)
def _inverse_index(op: InverseIndex, value: Value) -> Iterator[Partition]:
    (targets,) = value.inputs

    def some_positions(start: int, stop: int) -> Value:
        found = invert(slice_axis(targets, 0, start, stop), op.length)
        return where(found < 0, -1, found + start)

    yield concatenated(value, 0, [value], lambda start, stop: invert(targets - start, stop - start))
    yield reduced(value, "maximum", targets.size, [targets], some_positions)
