"""Sampling images at the coordinates that another tensor holds."""

from dataclasses import dataclass

from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, Array
from vkinfer.core.graph import Value, apply, constant, elementwise, evaluate
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import Shape, check_size
from vkinfer.core.symbolic import always_equal, lower_bound, sym_max
from vkinfer.core.tracing import DIFFERENTIABLE
from vkinfer.ops.creation import full, positions, size_as
from vkinfer.ops.interpolation import Taps, cross_taps, cubic_weight, sample, taps_within
from vkinfer.ops.pointwise import clip, floor, minimum
from vkinfer.ops.views import index_axis, unsqueeze

TAP_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def _apply_padding(coordinate: Value, length: int, padding: str, align_corners: bool) -> Value:
    """Map coordinates outside an axis back into it, as the padding mode says."""
    if padding == "zeros":
        return coordinate
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and not always_equal(span, 0):
        span = sym_max(span, 1)
        phase = abs(coordinate - low) % (2 * span)
        coordinate = minimum(phase, 2 * span - phase) + low
    return clip(coordinate, 0, length - 1)


def axis_taps(coordinate: Value, length: int, mode: str, padding: str = "zeros", align_corners: bool = False) -> Taps:
    """Return the taps of samples at `coordinate`, in pixels, along an axis of `length`."""
    coordinate = unsqueeze(coordinate, [-1])
    if mode == "nearest":
        nearest = elementwise("round", _apply_padding(coordinate, length, padding, align_corners))
        return taps_within(nearest, full((1,), 1, coordinate.dtype), length)
    if mode == "linear":
        coordinate, padding = _apply_padding(coordinate, length, padding, align_corners), "zeros"
    base, offsets = floor(coordinate), constant(TAP_OFFSETS[mode], coordinate.dtype)
    distances = coordinate - base - offsets
    # The triangular filter has a kink at a pixel's centre, where its gradient would be zero. Each tap takes one side.
    weights = cubic_weight(distances) if mode == "cubic" else 1 + distances * (2 * offsets - 1)
    return taps_within(_apply_padding(base + offsets, length, padding, align_corners), weights, length)


@dataclass(frozen=True)
class GridSample(Primitive):
    """Sample x [images, channels, *space] at a grid [images, *points, axes], into [images, *points, channels].

    The grid lists a point's coordinates from the last axis to the first, and each spans the image from -1 to 1.
    """

    mode: str
    padding: str
    align_corners: bool

    def of(self, x: Value, grid: Value) -> Value:
        """Apply the primitive if its kernel can do the work and no gradient is needed, and otherwise its formula."""
        is_bilinear = self.mode == "linear" and self.padding != "reflection" and x.rank == 4
        has_kernel = is_bilinear and x.dtype in SINGLE_OR_LESS and grid.dtype == FLOAT32
        if not has_kernel or DIFFERENTIABLE.get() or any(lower_bound(length) < 1 for length in x.shape[2:]):
            return self.formula(x, grid)
        shape = (*grid.shape[:-1], x.shape[1])
        check_size(shape)
        return apply(self, [x, grid], x.dtype, shape)

    def taps(self, grid: Value, space: Shape) -> Taps:
        """Return the taps into the table of `pixel_rows`."""
        axes = []
        for axis, length in enumerate(space):
            unit = index_axis(grid, -1, -1 - axis) + 1
            pixel = unit * (size_as(length - 1, unit.dtype) * 0.5) if self.align_corners else (unit * length - 1) * 0.5
            axes.append(axis_taps(pixel, length, self.mode, self.padding, self.align_corners))
        return cross_taps(positions(grid.shape[:-1], 0), axes, space)

    def formula(self, x: Value, grid: Value) -> Value:
        """Compute the result from a table of taps."""
        return sample(x, self.taps(grid, x.shape[2:]))

    def reference(self, *arrays: Array) -> Array:
        return evaluate([self.formula(*map(constant, arrays))])[0]
