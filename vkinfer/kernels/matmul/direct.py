"""Direct convolution on cooperative matrices whose layout is known, for small windows with a stride of one.

It reads each pixel from global memory about once, where an implicit GEMM reads it for each tap. That matters most when
there are few filters to share a load. In float16 its weights have a layout of their own.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from vkinfer.core.families import Family
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.symbolic import always_equal, divides
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload
from vkinfer.kernels.base.encoding import Encoder, column_operands, divisor
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Job, Kernel, Launch, TuningChoice
from vkinfer.kernels.matmul.geometry import geometry
from vkinfer.kernels.matmul.packed_weights import profile_name
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.ops import pad, reshape, transpose
from vkinfer.ops.convolution import Window

SHADER, BF16X6_SHADER = "matmul_direct", "matmul_direct_bf16x6"
WINDOWS = ((3, 3), (2, 2))
GROUP, FILTER_SET, STRIP_WIDTH = 16, 32, 8
"""The channels of one fragment, and a subgroup's filters and its pixels along a row."""


@dataclass(frozen=True)
class DirectTiling:
    """A subgroup computes `FILTER_SET` filters for a strip of `STRIP_WIDTH` x `2 * rows` pixels.

    A workgroup has `across` x `down` strips, `sets` sets of filters, and `k_slices` copies of those subgroups, which
    each take `depth` groups of channels in an iteration.
    """

    rows: int
    across: int
    down: int
    sets: int
    k_slices: int
    depth: int
    splits: int = 1
    bf16x6: bool = field(default=False, kw_only=True)
    """Whether it computes in float32, from three bfloat16 pieces of each operand."""

    @property
    def shader(self) -> str:
        """Name the shader."""
        return BF16X6_SHADER if self.bf16x6 else SHADER

    @property
    def threads(self) -> int:
        """The size of a workgroup."""
        return 32 * self.across * self.down * self.sets * self.k_slices

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width of a workgroup's tile."""
        return 2 * self.rows * self.down, STRIP_WIDTH * self.across

    def iterations(self, problem: MatMulProblem) -> int:
        """Return those of all splits together."""
        return ceil_div(problem.size_k // problem.taps, GROUP * self.depth * self.k_slices)

    def with_splits(self, splits: int, problem: MatMulProblem) -> "DirectTiling":
        """Return the tiling with as many of these splits as have work."""
        iterations = self.iterations(problem)
        return replace(self, splits=ceil_div(iterations, ceil_div(iterations, splits)))

    def steps_ahead(self, window_width: int) -> int:
        """Return for how many steps a thread holds weights. Short steps need more of them to cover a load's latency."""
        steps = self.depth * window_width
        return steps if self.rows <= 2 else min(count for count in (2, 3, steps) if steps % count == 0)

    def groups(self, problem: MatMulProblem) -> int:
        """Return the number of workgroups."""
        tiles = ceil_div(problem.height, self.size[0]) * ceil_div(problem.width, self.size[1])
        return (
            problem.batches * problem.images * tiles * ceil_div(problem.columns, FILTER_SET * self.sets) * self.splits
        )

    def suits(self, problem: MatMulProblem) -> bool:
        """Tell whether the shader can run the problem."""
        groups = ceil_div(problem.size_k // problem.taps, GROUP)
        has_arithmetic = problem.allows_bf16x6 if self.bf16x6 else problem.coopmat
        return has_arithmetic and not always_equal(problem.images, 0) and groups % (self.depth * self.k_slices) == 0

    def _patch_pixels(self, taps: int) -> int:
        margin = 2 if taps > 4 else 1
        return (self.size[0] + margin) * (self.size[1] + margin)

    def fits(self, traits: Traits) -> bool:
        """Tell whether the device can run this tiling."""
        if self.bf16x6 and not traits.bfloat16_matrices:
            return False
        patch = self.depth * self.k_slices * ((96 if self.bf16x6 else 32) * round_up(self._patch_pixels(9), 4) + 64)
        sums = 64 * self.rows * self.threads if self.k_slices > 1 else 0
        return self.threads <= traits.max_threads and max(patch, sums) <= traits.max_shared_bytes

    def workload(self, problem: MatMulProblem, _: Traits) -> Workload:
        """Count the work that this tiling of the problem takes, for the cost model."""
        pixels, channels = self.size[0] * self.size[1], GROUP * self.depth * self.k_slices
        filters, side = FILTER_SET * self.sets, 3 if problem.taps > 4 else 2
        patch, weights = self._patch_pixels(problem.taps) * channels, problem.taps * channels * filters
        strips = self.across * self.down
        if self.bf16x6:
            registers, fragments = patch * 5 // 4 + 120 * self.threads, problem.taps * self.rows
        else:
            registers = patch * 5 // 8 + (8 * side * self.steps_ahead(side) + 100) * self.threads
            fragments = side * (self.rows + side - 1)
        return Workload(
            self.shader,
            self.groups(problem),
            self.threads,
            registers=registers + 16 * self.rows * self.threads,
            iterations=ceil_div(self.iterations(problem), self.splits),
            loads=patch + weights,
            reads=strips * (weights + self.sets * fragments * 16 * channels),
            multiply_adds=pixels * weights,
            results=pixels * filters * self.k_slices,
            partials=problem.batches * problem.rows * problem.columns * self.splits if self.splits > 1 else 0,
            window_loads=patch,
            tile=(self.rows, self.across, self.down, self.sets, self.k_slices, self.depth),
        )


def listed_tilings(family: Family) -> list[DirectTiling]:
    """Return the tilings in a family's profile."""
    lists = (family.matmul.direct, False), (family.matmul.direct_bf16x6, True)
    return [DirectTiling(*sizes, bf16x6=bf16x6) for listed, bf16x6 in lists for sizes in listed]


def output_sizes(a: View, window: Window, traits: Traits) -> dict[str, int]:
    """Return the fields of a `MatMulProblem` that tell that this kernel can run it, or none.

    The caller must have checked that the image can be loaded in chunks of channels.
    """
    plain = window.size in WINDOWS and window.strides == window.dilations == (1, 1)
    if not (plain and traits.known_fragments and traits.family.matmul.direct):
        return {}
    height, width = window.output(a.shape[2:-1])
    return {"images": a.shape[1], "height": height, "width": width}


def in_fragments(weights: Value) -> Value:
    """Lay out [*phases, filters, height, width, channels] so that one load gives each lane its part of a fragment.

    The axes become: the set of filters, the group of channels, the window's column and its row, the set's two
    fragments, the lane's line and its part, the lane's two pairs of channels, its two lines, and a pair's channels.
    """
    *phases, filters, height, width, channels = weights.shape
    padded = pad(weights, [(0, 0)] * len(phases) + [(0, -filters % FILTER_SET), (0, 0), (0, 0), (0, -channels % GROUP)])
    parts = reshape(padded, (-1, 8, 2, 2, height, width, ceil_div(channels, GROUP), 4, 2, 2))
    return reshape(transpose(parts, (0, 6, 5, 4, 2, 1, 7, 8, 3, 9)), (-1,))


@dataclass(frozen=True)
class DirectConv(Kernel):
    """Convolves [phases, batch, height, width, channels] with the weights of `in_fragments`, or in float32 with B."""

    problem: MatMulProblem
    tiles: DirectTiling
    window: Window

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
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.tiles.splits == 1 and divides(4, self.problem.columns) else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        source, problem, tiles = job.inputs[0], self.problem, self.tiles
        groups, iterations, image = tiles.groups(problem), tiles.iterations(problem), geometry(source, self.window, 2)
        encoder = Encoder(job, traits, aligned=divides(4, problem.columns))
        for view in job.inputs:
            encoder.read_batches(view, 0, chunks=True)
        constants = {"ROWS": tiles.rows, "SUBGROUPS_X": tiles.across, "SUBGROUPS_Y": tiles.down}
        constants |= {"K_SLICES": tiles.k_slices, "DEPTH": tiles.depth, "PHASES": problem.batches}
        constants |= {"WINDOW_HEIGHT": self.window.size[0], "WINDOW_WIDTH": self.window.size[1]}
        constants["COLUMN_OPERANDS"] = column_operands(job, problem.batches * problem.columns)
        params = {"weight_pitch": job.inputs[1].strides[-2] // 4} if tiles.bf16x6 else {}
        if not tiles.bf16x6:
            constants["AHEAD"] = tiles.steps_ahead(self.window.size[1])
        return encoder.launch(
            tiles.shader,
            name=profile_name("conv", problem.rows, problem.columns, problem.size_k, None),
            threads=tiles.threads,
            groups=groups,
            constants=constants,
            params={
                **params,
                "tiles_n": divisor(ceil_div(problem.columns, FILTER_SET * tiles.sets)),
                "tiles_x": divisor(ceil_div(problem.width, tiles.size[1])),
                "tiles_y": divisor(ceil_div(problem.height, tiles.size[0])),
                "splits": divisor(tiles.splits),
                "space": image["space"],
                "pitches": [pitch // chunk_width(not tiles.bf16x6) for pitch in image["pitches"]],
                "pads": image["pads"],
                "groups": groups,
                "width": problem.width,
                "height": problem.height,
                "filters": problem.columns,
                "channels": source.shape[-1],
                "iterations": iterations,
                "iterations_per_split": ceil_div(iterations, tiles.splits),
                "split_pitch": problem.batches * problem.rows * problem.columns,
            },
            flops=2 * problem.batches * problem.rows * problem.columns * problem.size_k,
            program=True,
        )
