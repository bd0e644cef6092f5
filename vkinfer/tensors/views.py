"""Views of a tensor's data. They share its storage, and run nothing."""

import dataclasses
from collections.abc import Sequence

from vkinfer import ops
from vkinfer.core.graph import placeholder
from vkinfer.core.shapes import Shape, dense_strides, normalize_axes
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose
from vkinfer.runtime import DeviceArray
from vkinfer.tensors.execution import Data, copied
from vkinfer.tensors.traced import ViewOp


def layout(data: Data) -> View:
    """Return the data's shape, strides and offset as a `View` of a dummy storage."""
    return View(Storage(data.dtype, 0), data.shape, data.strides, data.offset)


def _viewed(data: Data, op: ViewOp, view: View) -> Data:
    _, shape, strides, offset = view
    if isinstance(data, DeviceArray):
        return data.viewed(shape, strides, offset)
    return dataclasses.replace(
        data, shape=shape, strides=strides, offset=offset, view_ops=(*data.view_ops, (op, shape))
    )


def reshaped(data: Data, sizes: Sequence[int]) -> Data:
    """Give the elements another shape, in which one size may be -1. Copy them only if no strides describe that."""
    shape = ops.reshape(placeholder(data.dtype, data.shape), sizes).shape
    old = layout(data)
    view = old._replace(shape=shape, strides=dense_strides(shape)) if 0 in shape else old.reshaped(shape)
    return reshaped(copied(data), shape) if view is None else _viewed(data, Reshape(shape), view)


def transposed(data: Data, order: Sequence[int]) -> Data:
    """Permute the axes."""
    ops.transpose(placeholder(data.dtype, data.shape), order)
    axes = normalize_axes(order, len(data.shape))
    return _viewed(data, Transpose(axes), layout(data).transposed(axes))


def sliced(data: Data, axis: int, chosen: range) -> Data:
    """Keep some positions along one axis."""
    start, count, step = chosen.start if chosen else 0, len(chosen), chosen.step if len(chosen) > 1 else 1
    if count == data.shape[axis] and step == 1:
        return data
    return _viewed(data, Slice(axis, start, step, count), layout(data).sliced(axis, start, count, step))


def broadcast(data: Data, shape: Shape) -> Data:
    """Repeat the elements to fill a shape."""
    ops.broadcast_to(placeholder(data.dtype, data.shape), shape)
    return _viewed(data, Broadcast(shape), layout(data).broadcast(shape))
