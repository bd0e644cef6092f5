"""The shader parameters that describe a sliding window."""

from collections.abc import Sequence

from vkinfer.core.shapes import Shape
from vkinfer.core.symbolic import always_equal
from vkinfer.kernels.base.encoding import divisor
from vkinfer.kernels.base.storage import View
from vkinfer.ops.convolution import Window


def innermost_first(numbers: Sequence[int], filler: int) -> Shape:
    """Reorder one to three spatial numbers as (width, height, depth), with `filler` for the missing axes."""
    return (*reversed(numbers), *[filler] * (3 - len(numbers)))


def geometry(source: View, window: Window, first_axis: int) -> dict[str, Shape]:
    """Return the shader parameters of a window that slides over `source`, whose spatial axes start at `first_axis`."""
    axes = slice(first_axis, first_axis + len(window.size))
    # An axis of size one may have any stride. A padded window still steps along it, and shaders count addresses in
    # whole vector loads, so that stride is replaced by zero.
    pitches = [
        0 if always_equal(size, 1) else stride for size, stride in zip(source.shape, source.strides, strict=True)
    ]
    return {
        "space": innermost_first(source.shape[axes], 1),
        "pitches": (*innermost_first(pitches[axes], 0), pitches[first_axis - 1]),
        "strides": innermost_first(window.strides, 1),
        "dilations": innermost_first(window.dilations, 1),
        "pads": innermost_first(window.before, 0),
    }


def window_params(a: View, window: Window, channels: int) -> dict[str, Shape]:
    """Return the parameters by which a shader finds the elements of a window of [group, batch, *space, channels]."""
    names, sizes = ("window_widths", "window_heights", "channels"), (*innermost_first(window.size, 1)[:2], channels)
    return geometry(a, window, 2) | dict(zip(names, map(divisor, sizes), strict=True))


def implicit_gemm_params(a: View, window: Window, channels: int) -> dict[str, Shape]:
    """Return those, and the parameters by which an implicit GEMM finds the window of each of its rows."""
    sizes = map(divisor, innermost_first(window.output(a.shape[2:-1]), 1))
    return window_params(a, window, channels) | dict(zip(("widths", "heights", "depths"), sizes, strict=True))
