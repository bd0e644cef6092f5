"""Convolution and pooling.

The functions take ONNX's layout, [batch, channels, *space]. The primitives put channels last. The transposes
between the two are views, and cancel along a chain of layers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vkinfer.core.dtypes import SINGLE_OR_LESS, Array
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value, apply, constant, evaluate
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.ops.creation import full, pad, placed, spaced
from vkinfer.ops.linalg import matmul
from vkinfer.ops.reductions import identity, reduce
from vkinfer.ops.views import flip, move_axis, reshape, transpose, windows

MOST_TAPS = 128
"""The pooling and depthwise kernel unrolls its window up to this size."""


@dataclass(frozen=True)
class Window:
    """How a kernel slides: one entry for each spatial axis. `before` and `after` are the pads."""

    size: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        if any(len(field) != len(self.size) for field in (self.strides, self.dilations, self.before, self.after)):
            raise ShapeError(f"strides, dilations and pads must all cover the kernel's {len(self.size)} axes")
        if any(number < 1 for number in (*self.size, *self.strides, *self.dilations)):
            raise ShapeError("kernel sizes, strides and dilations must be positive")

    @property
    def extents(self) -> Shape:
        """How far the dilated kernel reaches along each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    def output(self, space: Sequence[int]) -> Shape:
        """Return the number of windows along each axis of `space`."""
        if len(space) != len(self.size):
            raise ShapeError(f"input has {len(space)} spatial axes, the kernel has {len(self.size)}")
        padded = [sum(parts) for parts in zip(space, self.before, self.after, strict=True)]
        sizes = tuple((p - e) // s + 1 for p, e, s in zip(padded, self.extents, self.strides, strict=True))
        if any(size < 0 for size in sizes):
            raise ShapeError(f"a kernel of extent {list(self.extents)} does not fit a padded input of {padded}")
        return sizes


@dataclass(frozen=True)
class Conv(Primitive):
    """[batch, *space, channels] convolved with weights [filters, *window, channels / groups]."""

    window: Window
    groups: int

    def reference(self, *arrays: Array) -> Array:
        x, weights = (constant(array, np.dtype(np.float64)) for array in arrays)
        return evaluate([_conv_as_matmul(x, weights, self.window, self.groups)])[0]


@dataclass(frozen=True)
class Pool(Primitive):
    """The sum or maximum of each window of [batch, *space, channels]. Padding does not count."""

    window: Window
    function: Literal["add", "maximum"]

    def reference(self, *arrays: Array) -> Array:
        return evaluate([_pool_as_reduction(constant(arrays[0]), self.window, self.function)])[0]


def patches(x: Value, window: Window, fill: float = 0, first_axis: int = 2) -> Value:
    """Pad the spatial axes, which start at `first_axis`, and append an axis for each that runs inside a window."""
    x = pad(x, [(0, 0)] * first_axis + list(zip(window.before, window.after, strict=True)), fill)
    for axis, slide in enumerate(zip(window.size, window.strides, window.dilations, strict=True), first_axis):
        x = windows(x, axis, *slide)
    return x


def _conv_as_matmul(x: Value, weights: Value, window: Window, groups: int) -> Value:
    shape = (x.shape[0], *window.output(x.shape[1:-1]), weights.shape[0])
    depth = weights.size // weights.shape[0]
    rows = reshape(patches(x, window, first_axis=1), (math.prod(shape[:-1]), groups, depth))
    columns = reshape(move_axis(weights, -1, 1), (groups, -1, depth))
    return reshape(move_axis(matmul(move_axis(rows, 1, 0), move_axis(columns, 1, 2)), 0, 1), shape)


def _pool_as_reduction(x: Value, window: Window, function: Literal["add", "maximum"]) -> Value:
    every = patches(x, window, identity(function, x.dtype), first_axis=1)
    return reduce(function, every, range(x.rank, every.rank))


def conv(x: Value, weights: Value, window: Window, groups: int = 1) -> Value:
    """Convolve with weights [filters, channels / groups, *window.size]."""
    _check_weights(x, weights, window)
    if groups < 1 or weights.shape[0] % groups:
        raise ShapeError(f"{weights.shape[0]} filters cannot form {groups} groups")
    if x.shape[1] != weights.shape[1] * groups:
        raise ShapeError(f"input has {x.shape[1]} channels, weights expect {weights.shape[1] * groups}")
    shape = (x.shape[0], *window.output(x.shape[2:]), weights.shape[0])
    x, weights = move_axis(x, 1, -1), move_axis(weights, 1, -1)
    if x.size == 0 or weights.size == 0:
        result = full(shape, 0, x.dtype)
    elif x.dtype in SINGLE_OR_LESS and len(window.size) <= 3:
        result = apply(Conv(window, groups), [x, weights], x.dtype, shape)
    else:
        result = _conv_as_matmul(x, weights, window, groups)
    return move_axis(result, -1, 1)


def _check_weights(x: Value, weights: Value, window: Window) -> None:
    if x.rank < 3 or x.rank != weights.rank or weights.shape[2:] != window.size:
        raise ShapeError(
            f"input {list(x.shape)}, weights {list(weights.shape)} and kernel {list(window.size)} do not fit each other"
        )
    if x.dtype != weights.dtype:
        raise ShapeError(f"input has dtype {x.dtype}, weights have {weights.dtype}")


def conv_transpose(x: Value, weights: Value, window: Window, groups: int = 1, bias: Value | None = None) -> Value:
    """Transposed convolution with weights [channels, filters / groups, *window.size], and a bias [filters].

    The window's pads are cut from the result, and negative ones extend it. Each phase of the stride becomes
    a set of filters of one ordinary convolution, so no time goes into multiplying inserted zeros.
    """
    _check_weights(x, weights, window)
    if groups < 1 or x.shape[1] != weights.shape[0] or x.shape[1] % groups:
        raise ShapeError(f"input has {x.shape[1]} channels, weights expect {weights.shape[0]} in {groups} groups")
    rank, filters, channels = (len(window.size), weights.shape[1] * groups, x.shape[1] // groups)
    if bias is not None and bias.shape != (filters,):
        raise ShapeError(f"bias has shape {list(bias.shape)}, but there are {filters} filters")
    taps = tuple(ceil_div(extent, stride) for extent, stride in zip(window.extents, window.strides, strict=True))
    for axis, (dilation, count, stride) in enumerate(zip(window.dilations, taps, window.strides, strict=True), 2):
        weights = placed(spaced(weights, axis, dilation), axis, 0, count * stride)
    split = [size for pair in zip(taps, window.strides, strict=True) for size in pair]
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    weights = flip(reshape(weights, (groups, channels, filters // groups, *split)), tap_axes)
    weights = reshape(transpose(weights, (0, *phase_axes, 2, 1, *tap_axes)), (-1, channels, *taps))

    margin = tuple(count - 1 for count in taps)
    phases = move_axis(conv(x, weights, Window(taps, (1,) * rank, (1,) * rank, margin, margin), groups), 1, -1)
    batch, *space, _ = phases.shape
    phases = reshape(phases, (batch, *space, groups, *window.strides, filters // groups))
    grows = any(cut < 0 for cut in window.before + window.after)
    if bias is not None and not grows:
        # Added before the phases are interleaved, the bias fuses into the convolution.
        phases = phases + reshape(bias, (groups, *[1] * rank, filters // groups))
    interleaved = [axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)]
    sizes = [size * stride for size, stride in zip(space, window.strides, strict=True)]
    result = reshape(transpose(phases, (0, *interleaved, rank + 1, -1)), (batch, *sizes, filters))
    excess = [
        count * stride - extent for count, stride, extent in zip(taps, window.strides, window.extents, strict=True)
    ]
    cuts = [(-before, -after - extra) for before, after, extra in zip(window.before, window.after, excess, strict=True)]
    result = pad(result, [(0, 0), *cuts])
    return move_axis(result + bias if bias is not None and grows else result, -1, 1)


def pool(function: Literal["add", "maximum"], x: Value, window: Window) -> Value:
    """Return the sum or the maximum of each window. Padding does not count."""
    space = window.output(x.shape[2:])
    x = move_axis(x, 1, -1)
    if x.dtype in SINGLE_OR_LESS and x.size and len(space) <= 3 and math.prod(window.size) <= MOST_TAPS:
        result = apply(Pool(window, function), [x], x.dtype, (x.shape[0], *space, x.shape[-1]))
    else:
        result = _pool_as_reduction(x, window, function)
    return move_axis(result, -1, 1)
