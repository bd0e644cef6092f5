"""Operators that sample an image at coordinates given by another tensor."""

import math

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import accumulator, is_float
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import check_size
from vkinfer.core.symbolic import sym_max
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.onnx.lowerings.layers.convolution import explicit_window
from vkinfer.ops import Value
from vkinfer.ops.grid_sampling import TAP_OFFSETS, GridSample, axis_taps
from vkinfer.ops.integer_blends import blend_integers
from vkinfer.ops.interpolation import Taps, cross_taps, pixel_rows, sample


@lowering("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = mode.removeprefix("bi")  # the names of opset 16
    if mode not in TAP_OFFSETS or padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f'mode "{mode}" or padding_mode "{padding_mode}" is unknown')
    space = x.shape[2:]
    if not space or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(space)):
        raise ShapeError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    op, grid = GridSample(mode, padding_mode, bool(align_corners)), ops.widen(grid)
    if is_float(x.dtype) or mode == "nearest":
        return ops.move_axis(op.of(x, grid), -1, 1)
    return ops.move_axis(blend_integers(pixel_rows(x), {0: op.taps(grid, space)}, truncate=True), -1, 1)


@lowering("AffineGrid")
def affine_grid(theta: Value, size: Host, *, align_corners: int = 0) -> Value:
    space = size.reshape(-1).tolist()[2:]
    rank = len(space)
    if not space or any(length < 0 for length in space) or theta.shape != (size.flat[0], rank, rank + 1):
        raise ShapeError(f"theta of shape {list(theta.shape)} does not fit the size {size.tolist()}")
    check_size([theta.shape[0], *space, rank])
    wide = accumulator(theta.dtype)
    matrices = ops.unsqueeze(ops.cast(theta, wide), range(1, rank + 1))
    grid = ops.index_axis(matrices, -1, rank)
    for axis, length in enumerate(space):
        gaps = sym_max(length - 1, 1) if align_corners else length
        doubled = ops.positions([length, *[1] * (rank - axis)], 0, wide) * 2
        along = (doubled - (gaps if align_corners else length - 1)) / gaps
        grid = grid + ops.index_axis(matrices, -1, rank - 1 - axis) * along
    return ops.cast(grid, theta.dtype)


@lowering("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    window = explicit_window(weights.shape[2:], strides, dilations, pads)
    if x.rank < 3 or tuple(kernel_shape or window.size) != window.size:
        raise ShapeError(f"input {list(x.shape)}, weights {list(weights.shape)} and kernel {kernel_shape} do not fit")
    batch, channels, *space = x.shape
    output, rank, points, filters = window.output(space), len(space), math.prod(window.size), weights.shape[0]
    if (
        min(group, offset_group) < 1
        or channels != weights.shape[1] * group
        or channels % offset_group
        or filters % group
    ):
        raise ShapeError(
            f"{channels} channels and weights {list(weights.shape)} "
            f"cannot form {group} groups and {offset_group} offset groups"
        )
    for name, given, each in (("offset", offset, rank), ("mask", mask, 1)):
        if given is not None and given.shape != (expected := (batch, offset_group * points * each, *output)):
            raise ShapeError(f"{name} has shape {list(given.shape)}, not {list(expected)}")

    # Every offset group is sampled as an image of its own, at coordinates [images, points, pixels].
    images, pixels, wide = batch * offset_group, math.prod(output), accumulator(x.dtype)
    offset = ops.reshape(ops.cast(offset, wide), (images, points, rank, pixels))
    check_size([images, points, pixels, max(2**rank, channels // offset_group)])
    in_kernel = np.indices(window.size).reshape(rank, points, 1)
    axes = []
    for axis, length in enumerate(space):
        in_output = ops.reshape(ops.broadcast_to(ops.positions(output, axis, wide), output), (1, pixels))
        first = ops.constant(in_kernel[axis] * window.dilations[axis] - window.before[axis], wide)
        regular = first + in_output * window.strides[axis]
        axes.append(axis_taps(ops.index_axis(offset, 2, axis) + regular, length, "linear"))
    taps = cross_taps(ops.positions((images, 1, 1), 0), axes, space)
    if mask is not None:
        taps = Taps(taps.indices, taps.weights * ops.reshape(ops.cast(mask, wide), (images, points, pixels, 1)))
    columns = sample(ops.reshape(x, (images, channels // offset_group, *space)), taps)

    k = points * channels // group
    columns = ops.reshape(columns, (batch, offset_group, points, pixels, channels // offset_group))
    columns = ops.reshape(ops.transpose(columns, (0, 3, 1, 4, 2)), (batch * pixels, group, k))
    kernels = ops.move_axis(ops.reshape(weights, (group, filters // group, k)), 1, 2)
    result = ops.move_axis(ops.matmul(ops.move_axis(columns, 1, 0), kernels), 0, 1)
    result = ops.reshape(result, (batch, *output, filters))
    return ops.move_axis(result if bias is None else result + bias, -1, 1)
