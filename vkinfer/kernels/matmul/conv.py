"""The planner of `Conv`."""

import math

from vkinfer.core.graph import Value
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View
from vkinfer.kernels.base.task import Builder, planner
from vkinfer.kernels.matmul.pack_pixels import packed
from vkinfer.kernels.matmul.tiled import Terms, multiply, right_operand, uses_coopmat
from vkinfer.kernels.matmul.window import SlidingWindow, channels_last
from vkinfer.ops import equal, move_axis, pad, positions, reshape, where
from vkinfer.ops.convolution import MAX_TAPS, Conv, Window

NARROWEST_GROUP = 32
"""Channels or filters. Matrix units take as long over a narrower group, and load it in smaller pieces."""


def _merge_groups(weights: Value, groups: int) -> tuple[Value, int]:
    """Join narrow groups into fewer, whose weights are zero outside their diagonal blocks."""
    filters, *window, channels = weights.shape
    each = filters // groups
    joined = math.gcd(groups, 1 << max(NARROWEST_GROUP // max(channels, each), 1).bit_length() - 1)
    if joined == 1 or not weights.is_constant:
        return weights, groups
    blocks = reshape(weights, (groups // joined, joined, -1, 1, channels))
    shape = (1, joined, 1, joined, 1)
    diagonal = where(equal(positions(shape, 1), positions(shape, 3)), blocks, 0)
    return reshape(diagonal, (filters, *window, joined * channels)), groups // joined


def _terms(op: Conv, weights: Value, window: Window, groups: int, channels: int) -> Terms | None:
    """Return the terms of `op` in a product with this window, groups and channels, or None if it has no others."""
    merged = groups < op.groups
    # Pixels that are packed in pairs halve the stride, and a window of odd width then ends in half a pair.
    overhangs = window.strides != op.window.strides and op.window.size[-1] % 2
    if not (merged or overhangs or op.skips_padding):
        return None
    group_channels, last_channels = weights.shape[-1] if merged else channels, channels // 2 if overhangs else channels
    return Terms(group_channels, weights.shape[0] // op.groups, last_channels, op.skips_padding)


@planner(Conv)
def plan_conv(op: Conv, value: Value, builder: Builder) -> View:
    """Use the depthwise kernel, a plain product for pointwise filters, or a product that gathers its windows."""
    x, weights = value.inputs
    window, groups, filters = op.window, op.groups, weights.shape[0]
    taps = math.prod(window.size)
    output = builder.temporary(value.dtype, value.shape)
    if weights.shape[-1] == 1 and filters == groups and taps <= MAX_TAPS:
        by_tap = pad(move_axis(reshape(weights, (filters, taps)), 0, 1), [(0, 0), (0, -filters % 4)])
        inputs = [channels_last(x, builder), builder.dense(builder.view(by_tap))]
        return builder.emit(SlidingWindow(window, "add", weighted=True, skips_padding=op.skips_padding), inputs, output)

    if builder.target.half and uses_coopmat(value.dtype, builder.target):
        weights, groups = _merge_groups(weights, groups)
    ragged = op.groups == 1 and taps > 1 and x.shape[-1] % WIDEST_CHUNK and uses_coopmat(value.dtype, builder.target)
    repacked = packed(x, weights, window, builder, padded=not op.skips_padding) if ragged else None
    source, weights, window = repacked or (channels_last(x, builder), weights, window)
    channels = weights.shape[-1]
    b = right_operand(move_axis(reshape(weights, (groups, filters // groups, -1)), 1, 2), builder)
    a = source._replace(
        shape=(groups, *source.shape[:-1], channels), strides=(channels * source.strides[-1], *source.strides)
    )
    pointwise = taps == 1 and value.shape[:-1] == x.shape[:-1] and not any(window.before + window.after)
    rows = a.reshaped((groups, value.size // filters, channels)) if pointwise else None
    terms = _terms(op, value.inputs[1], window, groups, channels)
    return multiply(rows or a, b, output, builder, None if rows else window, groups, terms=terms)
