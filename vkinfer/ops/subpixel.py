"""The convolution that doubles an image's height and width."""

import itertools
from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, apply, constant, evaluate
from vkinfer.core.primitive import Primitive
from vkinfer.ops.convolution import Window, conv
from vkinfer.ops.creation import concat
from vkinfer.ops.views import move_axis, reshape, slice_axis, transpose, unsqueeze

PHASES = 4
"""The places of an output pixel within its input pixel, row by row."""


def phase_window(row: int, column: int) -> Window:
    """Return the 2 x 2 input pixels that lie nearest to the outputs of a phase."""
    return Window((2, 2), (1, 1), (1, 1), (1 - row, 1 - column), (row, column))


@dataclass(frozen=True)
class SubpixelConv(Primitive):
    """From [batch, height, width, channels] to [batch, height, width, phases, filters].

    Each phase has its own window, and its own weights in [phases, filters, 2, 2, channels].
    """

    def formula(self, x: Value, weights: Value) -> Value:
        """Return the same as one convolution for each phase."""
        results = []
        for phase, place in enumerate(itertools.product((0, 1), repeat=2)):
            own = reshape(slice_axis(weights, 0, phase, phase + 1), weights.shape[1:])
            result = conv(move_axis(x, -1, 1), move_axis(own, -1, 1), phase_window(*place))
            results.append(unsqueeze(move_axis(result, 1, -1), [3]))
        return concat(results, 3)

    def reference(self, *arrays: Array) -> Array:
        return evaluate([self.formula(*(constant(array, np.dtype(np.float64)) for array in arrays))])[0]


def subpixel_conv(x: Value, weights: Value) -> Value:
    """Apply `SubpixelConv`, and interleave its phases into [batch, 2 * height, 2 * width, filters]."""
    (batch, height, width, _), filters = x.shape, weights.shape[1]
    phases = apply(SubpixelConv(), [x, weights], x.dtype, (batch, height, width, PHASES, filters))
    rows = transpose(reshape(phases, (batch, height, width, 2, 2 * filters)), (0, 1, 3, 2, 4))
    return reshape(rows, (batch, 2 * height, 2 * width, filters))
