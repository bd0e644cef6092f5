"""3 x 3 convolution by Winograd's F(2x2, 3x3): 16 products for four outputs, in place of 36.

It pays without matrix units, where products are slow. One kernel transforms both operands on their way to shared
memory, so it needs no scratch space, and reads the same weights as the tiled product.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from vkinfer.core.shapes import ceil_div
from vkinfer.kernels.base.costs import Workload
from vkinfer.kernels.base.encoding import Encoder, divisor
from vkinfer.kernels.base.task import Job, Kernel, Launch, TuningChoice
from vkinfer.kernels.matmul.window import geometry

if TYPE_CHECKING:
    from vkinfer.core.traits import Traits
    from vkinfer.kernels.base.storage import View
    from vkinfer.kernels.matmul.tiling import MatMulProblem
    from vkinfer.ops.convolution import Window

PLANES = 16
MAX_CHANNELS = 2048
"""Bounds a thread's loop, which old drivers cut short."""


@dataclass(frozen=True)
class WinogradTiling:
    """A workgroup's patches and filters, the channels that it takes at a time, and a thread's share of a plane."""

    patches: int
    filters: int
    channels: int
    thread_patches: int
    thread_filters: int
    splits: ClassVar[int] = 1

    @property
    def threads(self) -> int:
        """The size of a workgroup. It has a thread for each quad of a plane's operands."""
        return PLANES * (self.patches // self.thread_patches) * (self.filters // self.thread_filters)

    def groups(self, problem: MatMulProblem) -> int:
        """Return the number of workgroups."""
        return ceil_div(problem.patches, self.patches) * ceil_div(problem.columns, self.filters)

    def suits(self, problem: MatMulProblem) -> bool:
        """Tell whether the shader can run the problem."""
        return problem.patches > 0 and problem.depth // problem.taps % self.channels == 0

    def fits(self, traits: Traits) -> bool:
        """Tell whether the device can run this block."""
        return (
            self.threads <= traits.max_threads
            and 4 * PLANES * (self.patches + self.filters) * self.channels <= traits.max_shared_bytes
        )

    def work(self, problem: MatMulProblem, _: Traits) -> Workload:
        """Count what the problem takes."""
        sums = PLANES * self.patches * self.filters
        return Workload(
            "winograd",
            self.groups(problem),
            self.threads,
            registers=sums + 144 * self.threads,
            steps=problem.depth // problem.taps // self.channels,
            loads=(PLANES * self.patches + problem.taps * self.filters) * self.channels,
            reads=self.threads * (self.thread_patches + self.thread_filters) * self.channels,
            products=sums * self.channels,
            results=sums,
        )


BLOCKS = (
    WinogradTiling(32, 32, 8, 8, 8),
    WinogradTiling(16, 32, 16, 4, 8),
    WinogradTiling(16, 16, 16, 4, 4),
    WinogradTiling(16, 16, 8, 4, 8),
)


def patches(a: View, b: View, window: Window) -> int:
    """Count the patches of a convolution whose image has whole quads. Zero means that the kernel cannot take it."""
    if (window.size, window.strides, window.dilations, a.shape[0]) != ((3, 3), (1, 1), (1, 1), 1):
        return 0
    if a.shape[-1] > MAX_CHANNELS or b.shape[-1] % 4 or not b.has_chunks(-1, 4):
        return 0
    height, width = window.output(a.shape[2:-1])
    return a.shape[1] * ceil_div(height, 2) * ceil_div(width, 2)


def candidates(problem: MatMulProblem, traits: Traits) -> list[WinogradTiling]:
    """List the blocks that can run a problem."""
    return [block for block in BLOCKS if block.suits(problem) and block.fits(traits)]


@dataclass(frozen=True)
class Winograd(Kernel):
    """Convolves [1, batch, height, width, channels] with [1, 9 * channels, filters]."""

    problem: MatMulProblem
    block: WinogradTiling
    window: Window
    skips_padding: bool

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.block)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always"]:
        return "always"

    def launch(self, job: Job, traits: Traits) -> Launch:
        (source, weights), problem, block = job.inputs, self.problem, self.block
        (height, width), channels = self.window.output(source.shape[2:-1]), source.shape[-1]
        groups, placement = block.groups(problem), geometry(source, self.window, 2)
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, 0, chunks=True)
        return encoder.launch(
            "winograd",
            name=f"winograd {problem.rows}x{problem.columns}x{problem.depth}",
            threads=block.threads,
            groups=groups,
            constants={
                "TILE_M": block.patches,
                "TILE_N": block.filters,
                "TILE_K": block.channels,
                "THREAD_ROWS": block.thread_patches,
                "THREAD_QUADS": block.thread_filters // 4,
                "SKIPS_PADDING": self.skips_padding,
            },
            params={
                "tiles_n": divisor(ceil_div(problem.columns, block.filters)),
                "patches_across": divisor(ceil_div(width, 2)),
                "patches_down": divisor(ceil_div(height, 2)),
                "space": placement["space"],
                "pitches": [pitch // 4 for pitch in placement["pitches"]],
                "pads": placement["pads"],
                "width": width,
                "height": height,
                "filters": problem.columns,
                "channels": channels,
                "patches": problem.patches,
                "groups": groups,
                "weight_pitch": weights.strides[-2] // 4,
            },
            flops=2 * PLANES * problem.patches * channels * problem.columns,
            program=True,
        )
