"""3 x 3 convolution by Winograd's F(2x2, 3x3), which takes 16 multiplications for four outputs in place of 36.

It is used only without cooperative matrices, where multiplications are the bottleneck. One kernel transforms both
operands as it copies them to shared memory, so it needs no scratch memory, and reads the same weights as the implicit
GEMM.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from vkinfer.core.families import Family
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.symbolic import always_equal
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload
from vkinfer.kernels.base.encoding import Encoder, divisor
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Job, Kernel, Launch, TuningChoice
from vkinfer.kernels.matmul.geometry import geometry
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.ops.convolution import Window

PLANES = 16
"""A patch is 4 x 4 input pixels. Each of its 16 transformed elements belongs to a separate matmul, called a plane."""
MAX_CHANNELS = 2048
"""Bounds a thread's loop, because old drivers end long loops early."""


@dataclass(frozen=True)
class WinogradTiling:
    """A workgroup computes `patches` x `filters` results, and takes `channels` input channels in each iteration.

    Each thread accumulates `thread_patches` x `thread_filters` results of one plane.
    """

    patches: int
    filters: int
    channels: int
    thread_patches: int
    thread_filters: int
    half: bool = False
    """Whether it is for `winograd_half`, which transforms and multiplies in packed float16."""
    splits: ClassVar[int] = 1

    @property
    def shader(self) -> str:
        """The name of the shader."""
        return "winograd_half" if self.half else "winograd"

    @property
    def threads(self) -> int:
        """The size of a workgroup. The shader needs a thread for each four elements of a plane's operands."""
        return PLANES * (self.patches // self.thread_patches) * (self.filters // self.thread_filters)

    def groups(self, problem: MatMulProblem) -> int:
        """Return the number of workgroups."""
        return ceil_div(problem.patches, self.patches) * ceil_div(problem.columns, self.filters)

    def suits(self, problem: MatMulProblem) -> bool:
        """Tell whether the shader can run the problem."""
        if self.half != problem.half or always_equal(problem.patches, 0):
            return False
        return problem.size_k // problem.taps % self.channels == 0

    def fits(self, traits: Traits) -> bool:
        """Tell whether the device can run this tiling."""
        operands = PLANES * (self.patches + self.filters) * self.channels
        verdicts = round_up(4 * self.patches // self.thread_patches, 16)
        shared_bytes = 2 * operands + verdicts if self.half else 4 * operands
        return self.threads <= traits.max_threads and shared_bytes <= traits.max_shared_bytes

    def workload(self, problem: MatMulProblem, _: Traits) -> Workload:
        """Count the work that this tiling of the problem takes, for the cost model."""
        sums = PLANES * self.patches * self.filters
        return Workload(
            self.shader,
            self.groups(problem),
            self.threads,
            registers=2 * sums + 96 * self.threads if self.half else sums + 144 * self.threads,
            iterations=problem.size_k // problem.taps // self.channels,
            loads=(PLANES * self.patches + problem.taps * self.filters) * self.channels,
            reads=self.threads * (self.thread_patches + self.thread_filters) * self.channels,
            multiply_adds=sums * self.channels,
            results=sums,
            tile=(self.patches, self.filters, self.channels, self.thread_patches, self.thread_filters),
        )


def listed_tilings(family: Family) -> list[WinogradTiling]:
    """Return the tilings in a family's profile."""
    listed = {False: family.matmul.winograd, True: family.matmul.winograd_half}
    return [WinogradTiling(m, n, k, rows, columns, half) for half in listed for m, n, k, rows, columns in listed[half]]


def count_patches(a: View, b: View, window: Window, half: bool) -> int:
    """Count a convolution's 2 x 2 output patches, or return 0 if this kernel cannot run it.

    The caller must have checked that the image can be loaded four channels at a time.
    """
    if (window.size, window.strides, window.dilations, a.shape[0]) != ((3, 3), (1, 1), (1, 1), 1):
        return 0
    if a.shape[-1] > MAX_CHANNELS or b.shape[-1] % 4 or not b.has_chunks(-2 if half else -1, 4):
        return 0
    height, width = window.output(a.shape[2:-1])
    return a.shape[1] * ceil_div(height, 2) * ceil_div(width, 2)


def candidates(problem: MatMulProblem, traits: Traits) -> list[WinogradTiling]:
    """List the tilings that can run a problem."""
    return [tiles for tiles in listed_tilings(traits.family) if tiles.suits(problem) and tiles.fits(traits)]


@dataclass(frozen=True)
class Winograd(Kernel):
    """Convolves [1, batch, height, width, channels] with [1, 9 * channels, filters]."""

    problem: MatMulProblem
    tiles: WinogradTiling
    window: Window
    skips_padding: bool

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.tiles)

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
        (source, weights), problem, tiles = job.inputs, self.problem, self.tiles
        (height, width), channels = self.window.output(source.shape[2:-1]), source.shape[-1]
        groups, window_params = tiles.groups(problem), geometry(source, self.window, 2)
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, 0, chunks=True)
        return encoder.launch(
            tiles.shader,
            name=f"winograd {problem.rows}x{problem.columns}x{problem.size_k}",
            threads=tiles.threads,
            groups=groups,
            constants={
                "TILE_M": tiles.patches,
                "TILE_N": tiles.filters,
                "TILE_K": tiles.channels,
                "THREAD_ROWS": tiles.thread_patches,
                "THREAD_QUADS": tiles.thread_filters // 4,
                "SKIPS_PADDING": self.skips_padding,
            },
            params={
                "tiles_n": divisor(ceil_div(problem.columns, tiles.filters)),
                "patches_across": divisor(ceil_div(width, 2)),
                "patches_down": divisor(ceil_div(height, 2)),
                "space": window_params["space"],
                "pitches": [pitch // 4 for pitch in window_params["pitches"]],
                "pads": window_params["pads"],
                "width": width,
                "height": height,
                "filters": problem.columns,
                "channels": channels,
                "patches": problem.patches,
                "groups": groups,
                "weight_pitch": weights.strides[-1 if tiles.half else -2] // 4,
            },
            flops=2 * PLANES * problem.patches * channels * problem.columns,
            program=True,
        )
