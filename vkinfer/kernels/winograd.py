"""3 x 3 convolution by Winograd's F(2x2, 3x3): 16 products for four outputs, in place of 36.

It pays without matrix units, where products are slow, and when there are channels enough to outweigh the transforms,
which move four times the image. That, and weights 16/9 as large, cost too much memory except in float16 precision.
"""

from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value, constant
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.matrix import multiply, right_operand, uses_units
from vkinfer.kernels.storage import View
from vkinfer.kernels.task import Builder, Job, Kernel, Launch
from vkinfer.kernels.window import geometry
from vkinfer.ops import index_axis, reshape, stack, transpose
from vkinfer.ops.convolution import Conv, Window

FEWEST_CHANNELS = 64
"""Of channels * filters / (channels + filters), which is the ratio of the products saved to the elements moved."""
FEWEST_TILES = 256
"""With fewer, reading the larger weights takes longer than the products that were saved."""


@dataclass(frozen=True)
class Transform(Kernel):
    """From an image to its tiles' 16 planes, or with `back` from those to an image of `shape`."""

    window: Window
    shape: Shape
    back: bool

    @property
    def has_epilogue(self) -> bool:
        return self.back

    @property
    def narrow_output(self) -> Literal["always"]:
        return "always"

    def launch(self, job: Job, traits: Traits) -> Launch:
        source, (batch, height, width, _) = job.inputs[0], self.shape
        quads, across, down = source.shape[-1] // 4, ceil_div(width, 2), ceil_div(height, 2)
        threads, total = threads_for(traits, 128), batch * down * across * quads
        if self.back:
            image: dict[str, Shape] = {"space": (width, height)}
        else:
            placement = geometry(source, self.window, 1)
            image = {name: placement[name] for name in ("space", "pitches", "pads")}
        encoder = Encoder(job, traits)
        encoder.read_batches(source, 0, chunks=True)
        divisors = {"quads": divisor(quads), "tiles_across": divisor(across), "tiles_down": divisor(down)}
        return encoder.launch(
            "winograd",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"BACK": self.back},
            params={**image, **divisors, "total": total},
            flops=total * 4 * (24 if self.back else 32),
            program=True,
        )


def _tiles(shape: Shape) -> int:
    return shape[0] * ceil_div(shape[1], 2) * ceil_div(shape[2], 2)


def pays(op: Conv, value: Value, source: View, builder: Builder) -> bool:
    """Tell whether this convolution of `source` can, and should, go through the transforms."""
    weights, window, target = value.inputs[1], op.window, builder.target
    filters, channels = weights.shape[0], weights.shape[-1]
    if (window.size, window.strides, window.dilations, op.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    if not (target.half and weights.is_constant and value.dtype == FLOAT32) or uses_units(value.dtype, target):
        return False
    if channels % 4 or filters % 4 or channels * filters < FEWEST_CHANNELS * (channels + filters):
        return False
    tiles = _tiles(value.shape)
    largest = 16 * 4 * max(tiles * channels, tiles * filters, channels * filters)
    if not source.has_chunks(-1, 4) or largest > target.traits.max_binding_bytes:
        return False
    return builder.choose("winograd", lambda: tiles >= FEWEST_TILES, lambda _: True)


def _spread(taps: Value) -> Value:
    """Turn the three taps along the first axis into four, along the second."""
    first, middle, last = (index_axis(taps, 0, tap) for tap in range(3))
    ends, half = first + last, constant(0.5, taps.dtype)
    return stack([first, (ends + middle) * half, (ends - middle) * half, last], 1)


def convolve(op: Conv, value: Value, source: View, output: View, builder: Builder) -> View:
    """Emit the forward transform, one product for each of the 16 planes, and the transform back."""
    weights, tiles = value.inputs[1], _tiles(value.shape)
    filters, channels = weights.shape[0], weights.shape[-1]
    planes = reshape(_spread(_spread(transpose(weights, (1, 2, 3, 0)))), (16, channels, filters))
    spread = builder.temporary(value.dtype, (16, tiles, channels))
    builder.emit(Transform(op.window, value.shape, back=False), [source], spread)
    products = builder.temporary(value.dtype, (16, tiles, filters))
    multiply(spread, right_operand(planes, builder), products, builder)
    return builder.emit(Transform(op.window, value.shape, back=True), [products], output)
