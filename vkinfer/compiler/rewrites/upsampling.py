"""Folds the doubling of an image by nearest neighbours into the 3 x 3 convolution that follows it.

Each window covers only 2 x 2 pixels of the small image, so the taps that fall on one pixel are added up in advance.
That gives a `SubpixelConv` with four ninths of the arithmetic.
"""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import same_shape
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.convolution import Conv, Window
from vkinfer.ops.subpixel import subpixel_conv
from vkinfer.ops.views import Broadcast, Reshape

MIN_CHANNELS = 32
"""With fewer, the time goes into storing the result, and not into the arithmetic that folding saves."""
_SAME = Conv(Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), 1, False)


def _before_doubling(image: Value) -> Value | None:
    """Return the [batch, height, width, channels] of which `image` repeats each pixel 2 x 2 times, as Resize does."""
    if not (isinstance(image.op, Reshape) and isinstance(image.inputs[0].op, Broadcast)):
        return None
    repeated = image.inputs[0]
    small = repeated.inputs[0]
    if small.rank != 8:
        return None
    batch, height, width, channels = small.shape[::2]
    matches = (
        same_shape(small.shape[1::2], (1, 1, 1, 1))
        and same_shape(repeated.shape, (batch, 1, height, 2, width, 2, channels, 1))
        and same_shape(image.shape, (batch, 2 * height, 2 * width, channels))
    )
    return ops.reshape(small, small.shape[::2]) if matches else None


@pattern_rewrite(Conv)
def fold_upsampling(value: Value, target: Target) -> Value | None:
    """Apply only in float16 precision: an infinite pixel then gives an infinity where its taps would have given NaN."""
    image, weights = value.inputs
    if not (target.half and value.op == _SAME and weights.is_constant and weights.shape[-1] >= MIN_CHANNELS):
        return None
    if (small := _before_doubling(image)) is None:
        return None
    # The rows that share a pixel are the last two in the first phase, and the first two in the second. So are columns.
    taps = ops.unsqueeze(ops.cast(weights, FLOAT32), [0])
    for axis in (3, 2):
        first, middle, last = ops.split(taps, [1, 1, 1], axis)
        taps = ops.concat([ops.concat(pair, axis) for pair in ([first, middle + last], [first + middle, last])], 0)
    return subpixel_conv(small, ops.cast(taps, value.dtype))
