"""The kernel of bilinear `GridSample`, which finds each point's pixels and weights as it goes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import divides
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.partitioning import Partition, decomposed, independent
from vkinfer.kernels.base.registry import partition_rule
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.grid_sampling import GridSample


@dataclass(frozen=True)
class GridSampleKernel(Kernel):
    """Samples [images, height, width, channels] into [images, *points, channels]."""

    op: GridSample

    @property
    def has_epilogue(self) -> bool:
        return True

    def launch(self, job: Job, traits: Traits) -> Launch:
        pixels, grid = job.inputs
        _, height, width, channels = pixels.shape
        threads, total = threads_for(traits, 128), job.output.size
        encoder = Encoder(job, traits)
        encoder.read(pixels)
        encoder.read(grid)
        return encoder.launch(
            "grid_sample",
            threads=threads,
            groups=ceil_div(total, threads * 4),
            constants={
                "WHOLE_QUADS": divides(4, channels),
                "ALIGN_CORNERS": self.op.align_corners,
                "BORDER": self.op.padding == "border",
            },
            params={
                "channels": divisor(channels),
                "points": divisor(math.prod(grid.shape[1:-1])),
                "height": height,
                "width": width,
                "total": total,
            },
            flops=8 * total,
            program=True,
        )


@planner(GridSample)
def plan_grid_sample(op: GridSample, value: Value, builder: Builder) -> View:
    """Put the channels last in memory first, if that allows vector loads."""
    x, grid = map(builder.view, value.inputs)
    pixels = x.transposed([0, 2, 3, 1])
    if divides(4, pixels.shape[-1]):
        pixels = builder.aligned(pixels, 4)
    return builder.emit(GridSampleKernel(op), [pixels, grid], builder.temporary(value.dtype, value.shape))


@partition_rule(GridSample)
def partition_grid_sample(op: GridSample, value: Value) -> Iterator[Partition]:
    """Images, points and channels are independent. The formula can also split one channel of an image."""
    for axis, axes in enumerate([(0, 0), (None, 1), (None, 2), (1, None)]):
        yield independent(value, axis, axes)
    yield decomposed(value, lambda: op.formula(*value.inputs))
