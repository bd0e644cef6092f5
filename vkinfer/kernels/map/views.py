"""Planners of the primitives that only change a view, or only copy elements."""

import math
from collections.abc import Sequence

from vkinfer.core.graph import Value
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.shapes import Shape, dense_strides, leading_axes, same_shape
from vkinfer.core.symbolic import always_equal, hint, lower_bound
from vkinfer.kernels.base.encoding import MAX_AXES
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View
from vkinfer.kernels.base.task import Builder, Scalar, planner
from vkinfer.kernels.map.elementwise import follow_layout, operand
from vkinfer.ops.creation import Append, Concat, RowMajorConcat
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose, Windows


@planner(Reshape)
def plan_reshape(op: Reshape, value: Value, builder: Builder) -> View:
    """Copy only if no strides describe the new shape."""
    source = builder.view(value.inputs[0])
    view = source.reshaped(op.shape)
    if view is not None:
        return view
    old, new = _innermost_axes(source, op.shape)
    dense = builder.dense(source.transposed(_moved_last(old, len(source.shape))))
    return View.dense(dense.storage, op.shape, _moved_last(new, len(op.shape)))._replace(offset=dense.offset)


def _innermost_axes(source: View, shape: Shape) -> tuple[range, range]:
    """Find the axes that a reshape's copy should leave innermost, as they are numbered before the reshape and after it.

    They are the source's innermost axis, if that is kept or split, or its innermost few, if they merge into one. So
    channels stay last through the merging of windows and through a shuffle. If there are none, the ranges are empty.
    """
    moving = [axis for axis in source.memory_order if not always_equal(source.shape[axis], 1)]
    for count in range(1, len(moving)):
        old = range(min(moving[-count:]), max(moving[-count:]) + 1)
        start, stop = (leading_axes(shape, math.prod(source.shape[:end])) for end in (old.start, old.stop))
        if start is None or stop is None or any(axis in old for axis in moving[:-count]):
            continue
        size = math.prod(shape[start:stop])
        if hint(size) >= WIDEST_CHUNK and (count == 1 or always_equal(size, shape[stop - 1])):
            return old, range(start, stop)
    return range(0), range(0)


def _moved_last(axes: range, rank: int) -> list[int]:
    return [*(axis for axis in range(rank) if axis not in axes), *axes]


@planner(Transpose)
def plan_transpose(op: Transpose, value: Value, builder: Builder) -> View:
    """Permute the strides."""
    return builder.view(value.inputs[0]).transposed(op.order)


@planner(Broadcast)
def plan_broadcast(op: Broadcast, value: Value, builder: Builder) -> View:
    """Give repeated axes a stride of zero."""
    return builder.view(value.inputs[0]).broadcast(op.shape)


@planner(Slice)
def plan_slice(op: Slice, value: Value, builder: Builder) -> View:
    """Move the offset and scale one stride."""
    return builder.view(value.inputs[0]).sliced(op.axis, op.start, op.count, op.step)


@planner(Windows)
def plan_windows(op: Windows, value: Value, builder: Builder) -> View:
    """Describe the windows by two strides along the same source axis: one between windows, and one within a window."""
    source = builder.view(value.inputs[0])
    starts = source.sliced(op.axis, 0, value.shape[op.axis], op.step)
    return starts._replace(shape=value.shape, strides=(*starts.strides, source.strides[op.axis] * op.dilation))


@planner(RowMajorConcat)
@planner(Concat)
def plan_concat(op: Concat, value: Value, builder: Builder) -> View:
    """Copy each part into its slice. Fusion can then remove the copy, by letting the part's producer write there."""
    parts = [operand(part, builder) for part in value.inputs]
    order = follow_layout([part for part in parts if isinstance(part, View)], value.shape)
    output = builder.temporary(value.dtype, value.shape, None if isinstance(op, RowMajorConcat) else order)
    if stacked := _as_one_view(parts, op.axis):
        split = stacked.shape[op.axis : op.axis + 1 + len(stacked.shape) - value.rank]
        pitches = [pitch * output.strides[op.axis] for pitch in dense_strides(split)]
        strides = (*output.strides[: op.axis], *pitches, *output.strides[op.axis + 1 :])
        builder.copy(stacked, View(output.storage, stacked.shape, strides))
        return output
    start = 0
    for part, source in zip(parts, value.inputs, strict=True):
        builder.copy(part, output.sliced(op.axis, start, source.shape[op.axis]))
        start += source.shape[op.axis]
    return output


def _as_one_view(parts: Sequence[View | Scalar], axis: int) -> View | None:
    """View like slices of one tensor as a whole, with new axes before `axis` that count them.

    That holds if their offsets form a grid, as those of a space-to-depth or of Swin's patch merging do.
    """
    first = parts[0]
    views = [part for part in parts if isinstance(part, View)]
    if not isinstance(first, View) or len(views) < len(parts):
        return None
    geometry = (*first.shape, *first.strides)
    if any(
        view.storage is not first.storage or not same_shape((*view.shape, *view.strides), geometry) for view in views
    ):
        return None
    offsets, shape, strides = [view.offset for view in views], list(first.shape), list(first.strides)
    while len(offsets) > 1:
        step = offsets[1] - offsets[0]
        count = next(
            (n for n in range(2, len(offsets)) if not always_equal(offsets[n], offsets[0] + n * step)), len(offsets)
        )
        grid = [start + n * step for start in offsets[::count] for n in range(count)]
        if lower_bound(step) <= 0 or not same_shape(offsets, grid):
            return None
        shape.insert(axis, count)
        strides.insert(axis, step)
        offsets = offsets[::count]
    return View(first.storage, tuple(shape), tuple(strides), first.offset) if len(shape) <= MAX_AXES else None


@planner(Append)
def plan_append(op: Append, value: Value, builder: Builder) -> View:
    """Copy only the later parts. The first already lies at the start of a storage that has room for them."""
    first, *others = value.inputs
    output, start = builder.view(first)._replace(shape=value.shape), first.shape[op.axis]
    for part in others:
        builder.copy(operand(part, builder), output.sliced(op.axis, start, part.shape[op.axis]))
        start += part.shape[op.axis]
    return output


@planner(ShapeTensor)
def plan_shape_tensor(op: ShapeTensor, value: Value, builder: Builder) -> View:
    """Write each element from a scalar in the launch's parameters, where it can be symbolic."""
    output = builder.temporary(value.dtype, value.shape)
    for offset, element in enumerate(op.elements):
        builder.copy(Scalar(element), View(output.storage, (1,), (1,), offset))
    return output
