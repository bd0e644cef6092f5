"""Plans a `Conv` as a depthwise kernel, a plain matmul or an implicit GEMM, and a `SubpixelConv` as the last."""

import math
from dataclasses import replace

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import always_equal, divides
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View
from vkinfer.kernels.base.task import Builder, planner
from vkinfer.kernels.matmul.coopmat import uses_coopmat
from vkinfer.kernels.matmul.pack_pixels import pack_pixels
from vkinfer.kernels.matmul.tiled import ConvTerms, emit_tiled_matmul, right_operand
from vkinfer.kernels.matmul.window import SlidingWindow, channels_last, is_pointwise
from vkinfer.ops import equal, move_axis, pad, positions, reshape, where
from vkinfer.ops.convolution import MAX_TAPS, Conv, Window
from vkinfer.ops.subpixel import PHASES, SubpixelConv, phase_window

MIN_GROUP_WIDTH = 32
"""Groups with fewer channels and filters than this are merged.

On cooperative matrices a narrower group takes just as long, and needs smaller loads.
"""
MAX_STEM_K, MAX_STEM_LOADS = 64, 32
"""The most elements in a window that is gathered, and the most loads that this takes for each pixel of the input."""


def _merge_groups(weights: Value, groups: int) -> tuple[Value, int]:
    """Merge narrow groups into fewer, wider ones with block-diagonal weights. Return the weights and the groups."""
    filters, *window, channels = weights.shape
    group_filters = filters // groups
    factor = math.gcd(groups, 1 << max(MIN_GROUP_WIDTH // max(channels, group_filters), 1).bit_length() - 1)
    if factor == 1 or not weights.is_constant:
        return weights, groups
    blocks = reshape(weights, (groups // factor, factor, -1, 1, channels))
    shape = (1, factor, 1, factor, 1)
    diagonal = where(equal(positions(shape, 1), positions(shape, 3)), blocks, 0)
    return reshape(diagonal, (filters, *window, factor * channels)), groups // factor


def _conv_terms(op: Conv, weights: Value, window: Window, groups: int, channels: int) -> ConvTerms | None:
    """Say which terms of the GEMM with this window, groups and channels belong to `op`. Return None if all do."""
    merged = groups < op.groups
    # Packing pixels in pairs halves the stride. A window of odd width then covers only half of its last pair.
    overhangs = window.strides != op.window.strides and op.window.size[-1] % 2
    if not (merged or overhangs or op.skips_padding):
        return None
    group_channels, last_channels = weights.shape[-1] if merged else channels, channels // 2 if overhangs else channels
    return ConvTerms(group_channels, weights.shape[0] // op.groups, last_channels, op.skips_padding)


def _is_stem(op: Conv, weights: Value, traits: Traits) -> bool:
    """Tell whether gathering the windows of an input that has few channels takes less time than packing it first."""
    if not (traits.known_fragments and traits.family.matmul.stream and weights.is_constant) or op.skips_padding:
        return False
    filters, size_k = weights.shape[0], math.prod(weights.shape[1:])
    loads = size_k * ceil_div(filters, 32) // math.prod(op.window.strides)
    return size_k <= MAX_STEM_K and loads <= MAX_STEM_LOADS


@planner(Conv)
def plan_conv(op: Conv, value: Value, builder: Builder) -> View:
    """Use the depthwise kernel if it applies, a plain matmul for 1 x 1 filters, and otherwise an implicit GEMM."""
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
    unaligned_channels = (
        op.groups == 1 and taps > 1 and x.shape[-1] % WIDEST_CHUNK and uses_coopmat(value.dtype, builder.target)
    )
    if unaligned_channels and _is_stem(op, weights, builder.target.traits):
        size_k, source = weights.size // filters, builder.view(x)
        by_filter = pad(reshape(weights, (1, filters, size_k)), [(0, 0), (0, 0), (0, -size_k % WIDEST_CHUNK)])
        b = builder.dense(builder.view(by_filter)).sliced(2, 0, size_k).transposed([0, 2, 1])
        return emit_tiled_matmul(source.broadcast((1, *source.shape)), b, output, builder, window, is_stem=True)
    repacked = pack_pixels(x, weights, window, builder, padded=not op.skips_padding) if unaligned_channels else None
    source, weights, window = repacked or (channels_last(x, builder), weights, window)
    channels = weights.shape[-1]
    matrices = move_axis(reshape(weights, (groups, filters // groups, -1)), 1, 2)
    b = right_operand(matrices, builder, scalar_a=not divides(WIDEST_CHUNK, channels))
    a = source._replace(
        shape=(groups, *source.shape[:-1], channels), strides=(channels * source.strides[-1], *source.strides)
    )
    # A stride has no effect along an axis of one pixel.
    steps = zip(x.shape[1:-1], op.window.strides, strict=True)
    strides = tuple(1 if always_equal(size, 1) else stride for size, stride in steps)
    pointwise = is_pointwise(replace(op.window, strides=strides))
    rows = a.reshaped((groups, value.size // filters, channels)) if pointwise else None
    terms = _conv_terms(op, value.inputs[1], window, groups, channels)
    return emit_tiled_matmul(rows or a, b, output, builder, None if rows else window, groups, None, terms, weights)


@planner(SubpixelConv)
def plan_subpixel_conv(_: SubpixelConv, value: Value, builder: Builder) -> View:
    """Run the phases as the groups of one convolution, which all read the same channels."""
    x, weights = value.inputs
    source, matrices = channels_last(x, builder), move_axis(reshape(weights, (*weights.shape[:2], -1)), 1, 2)
    a = source.broadcast((PHASES, *source.shape))
    b = right_operand(matrices, builder, scalar_a=not divides(WIDEST_CHUNK, x.shape[-1]))
    output = builder.temporary(value.dtype, value.shape)
    return emit_tiled_matmul(a, b, output, builder, phase_window(0, 0), PHASES, filters=weights, subpixel=True)
