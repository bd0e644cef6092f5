"""The planner of `Conv`."""

import math

from vkinfer.core.graph import Value
from vkinfer.kernels.matrix import multiply, right_operand
from vkinfer.kernels.storage import View
from vkinfer.kernels.task import Builder, planner
from vkinfer.kernels.window import SlidingWindow, channels_last
from vkinfer.ops import move_axis, reshape
from vkinfer.ops.convolution import MOST_TAPS, Conv


@planner(Conv)
def plan_conv(op: Conv, value: Value, builder: Builder) -> View:
    """Use the depthwise kernel, a plain product for pointwise filters, or a product that gathers its windows."""
    x, weights = value.inputs
    window, groups = op.window, op.groups
    filters, channels, taps = weights.shape[0], weights.shape[-1], math.prod(window.size)
    source = channels_last(x, builder)
    output = builder.temporary(value.dtype, value.shape)
    if channels == 1 and filters == groups and taps <= MOST_TAPS:
        by_tap = builder.view(move_axis(reshape(weights, (filters, taps)), 0, 1))
        return builder.emit(SlidingWindow(window, "add", weighted=True), [source, by_tap], output)

    b = right_operand(move_axis(reshape(weights, (groups, filters // groups, taps * channels)), 1, 2), builder)
    a = source._replace(
        shape=(groups, *source.shape[:-1], channels), strides=(channels * source.strides[-1], *source.strides)
    )
    pointwise = taps == 1 and value.shape[:-1] == x.shape[:-1] and not any(window.before + window.after)
    rows = a.reshaped((groups, value.size // filters, channels)) if pointwise else None
    return multiply(rows or a, b, output, builder, None if rows else window, groups)
