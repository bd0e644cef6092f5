"""The tiled matrix product, which also serves convolution."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.core.symbolic import divides, is_symbolic
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import borrowable, hinted
from vkinfer.kernels.base.encoding import LARGE_INPUTS, Encoder, divisor
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice
from vkinfer.kernels.matmul import tiling, winograd
from vkinfer.kernels.matmul.packed_weights import code_constants, may_narrow, product_name
from vkinfer.kernels.matmul.window import gathering
from vkinfer.kernels.reduce.axis import ReduceAxis
from vkinfer.ops import move_axis, pad
from vkinfer.ops.convolution import Window
from vkinfer.ops.packed import PackedMatMul

STREAMED_WEIGHTS = 128
"""The least depth and columns of weights that are laid out for the streamed kernel."""


def uses_coopmat(dtype: DType, target: Target) -> bool:
    """Tell whether products of `dtype` run on matrix units."""
    traits = target.traits
    can_report = traits.max_storage_buffers > LARGE_INPUTS + 1  # An overflow record takes a binding.
    return traits.matrix_shape is not None and (dtype == FLOAT16 or (dtype == FLOAT32 and target.half and can_report))


def _has_chunks(view: View, depth_axis: int, units: bool) -> bool:
    return divides(chunk_width(units), view.shape[depth_axis]) and view.has_chunks(depth_axis, chunk_width(units))


class Terms(NamedTuple):
    """The terms that belong to a convolution whose product also has others, with a factor of zero.

    Zero times an infinity is NaN, so the kernels sum a result that is NaN again, over these terms alone.
    """

    group_channels: int
    group_filters: int
    """A filter takes only the channels of its own group, where several were merged."""
    last_channels: int
    """The channels that count in a window's last column."""
    skips_padding: bool


@dataclass(frozen=True)
class TiledMatMul(Kernel):
    """A [*batch, rows, depth] times B [*batch, depth, columns].

    With a window, A is [group, batch, *space, channels]. With `interleaved`, the result is [rows, batch, columns].
    """

    problem: tiling.MatMulProblem
    tiles: tiling.Tiling
    window: Window | None
    interleaved: bool
    packing: PackedMatMul | None = None
    """If set, B is codes [bytes, columns], and their scales follow."""
    terms: Terms | None = None

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.tiles)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return may_narrow(self.packing)

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        # Rows that are not whole quads would be stored half a word at a time.
        return "always" if self.tiles.splits == 1 and divides(4, self.problem.columns) else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b, *scales = job.inputs
        problem, tiles = self.problem, self.tiles
        by_depth = problem.by_depth
        b_has_chunks = _has_chunks(b, -2, problem.units) if by_depth else b.has_chunks(-1, chunk_width(problem.units))
        encoder = Encoder(job, traits, aligned=divides(4, problem.columns))
        encoder.read_batches(a, len(b.shape) - 2, chunks=not problem.gathered)
        encoder.read_batches(b, len(b.shape) - 2, chunks=b_has_chunks)
        constants = {"TILE_M": tiles.m, "TILE_N": tiles.n, "TILE_K": tiles.k, "TEAMS_K": tiles.teams_k}
        constants |= {"SPATIAL": max(len(self.window.size), 2) if self.window else 0, "B_BY_DEPTH": by_depth}
        # Where the depth varies, a split may have none of it.
        constants |= {"WHOLE_TILES": not is_symbolic(problem.depth) and problem.depth % tiles.k == 0}
        params = {**self._matrix_params(a, b), **(gathering(a, self.window, a.shape[-1]) if self.window else {})}
        if tiles.streamed:
            constants["OUTPUT_CHUNKS"] = divides(8, problem.columns) and _has_chunks(job.output.merged(), -1, True)
        if self.packing:
            encoder.read_batches(scales[0], 0, chunks=True)
            constants |= code_constants(self.packing, scales[0])
            params["scale_pitch"] = scales[0].strides[0]
        if self.terms:
            constants |= {"REPAIRS": True, "SKIPS_PADDING": self.terms.skips_padding}
            params |= {name: getattr(self.terms, name) for name in ("group_channels", "group_filters", "last_channels")}
        kind = "conv" if self.window else "matmul"
        return encoder.launch(
            tiles.shader(problem.units),
            name=product_name(kind, problem.rows, problem.columns, problem.depth, self.packing),
            threads=tiles.threads(problem.units, traits),
            groups=tiles.groups(problem),
            constants=constants | self._team_constants(traits),
            params=params,
            flops=2 * problem.batches * problem.rows * problem.columns * problem.depth,
            program=True,
        )

    def _team_constants(self, traits: Traits) -> dict[str, int]:
        tiles = self.tiles
        if not self.problem.units:
            return {"THREAD_ROWS": tiles.m // tiles.teams_m, "THREAD_QUADS": tiles.n // tiles.teams_n // 4}
        if tiles.streamed:
            return coopmat_constants(traits)
        teams = {"TEAMS_M": tiles.teams_m, "TEAMS_N": tiles.teams_n, "ROUND": tiles.round_fragments(traits)}
        return coopmat_constants(traits) | teams

    def _matrix_params(self, a: View, b: View) -> dict[str, int | Shape]:
        problem, tiles = self.problem, self.tiles
        return {
            "tiles_n": divisor(ceil_div(problem.columns, tiles.n)),
            "tiles_m": divisor(ceil_div(problem.rows, tiles.m)),
            "splits": divisor(tiles.splits),
            "rows": problem.rows,
            "columns": problem.columns,
            "depth": problem.depth,
            "split_depth": tiles.split_depth(problem.depth),
            "a_row_pitch": a.strides[1 if self.window else -2],
            "a_pitch": a.strides[-1],
            "b_depth_pitch": b.strides[-2],
            "b_column_pitch": b.strides[-1],
            "output_batch_pitch": problem.columns * (1 if self.interleaved else problem.rows),
            "output_row_pitch": problem.columns * (problem.batches if self.interleaved else 1),
            "split_pitch": problem.batches * problem.rows * problem.columns,
            "groups": tiles.groups(problem),
        }


def coopmat_constants(traits: Traits) -> dict[str, int]:
    """Return the constants that describe the device's matrix units to a shader."""
    assert traits.matrix_shape is not None
    assert traits.subgroup_size is not None
    return dict(zip(("UNIT_M", "UNIT_N", "UNIT_K"), traits.matrix_shape, strict=True), LANES=traits.subgroup_size)


def right_operand(b: Value, builder: Builder) -> View:
    """Lay out B [..., depth, columns] for vector loads. The layout of weights depends on no input's shape."""
    units = uses_coopmat(b.dtype, builder.target)
    chunk, last = chunk_width(units), b.rank - 1
    if not b.is_constant:
        view = builder.view(b)
        return view if view.strides[-1] == 1 or (units and view.strides[-2] == 1) else builder.dense(view)
    depth, columns = b.shape[-2:]
    streamed = builder.target.traits.known_fragments and min(depth, columns) >= STREAMED_WEIGHTS
    # Deep, narrow weights mostly meet deep, narrow tiles, whose rows would be too short to load well.
    if units and depth % chunk == 0 and (streamed or depth >= max(512, 2 * columns)):
        return builder.view(move_axis(b, -1, -2)).transposed([*range(last - 1), last, last - 1])
    padded = pad(b, [(0, 0)] * last + [(0, -columns % chunk)])
    return builder.view(padded).sliced(last, 0, columns)


def multiply(
    a: View,
    b: View,
    output: View,
    builder: Builder,
    window: Window | None = None,
    groups: int = 1,
    packed: tuple[PackedMatMul, View] | None = None,
    terms: Terms | None = None,
) -> View:
    """Emit a product of views that have the same batch axes, and the sum of its splits if it has any.

    With `packed`, B is codes, and that says how they are packed and where their scales are.
    """
    target = builder.target
    units = uses_coopmat(output.storage.dtype, target)
    batches, (depth, columns) = math.prod(b.shape[:-2]), b.shape[-2:]
    rows = output.size // (batches * columns)
    gathered, by_depth = not _has_chunks(a, -1, units), units and b.strides[-2] == 1 and b.strides[-1] != 1
    whole = not gathered and _has_chunks(b, -2, units)
    operands, packing = [a, b], None
    if packed:
        operands, packing, depth, by_depth = [a, b, packed[1]], packed[0], a.shape[-1], True
        whole = not gathered and packing.block % (2 * chunk_width(units)) == 0
    problem = tiling.MatMulProblem(
        batches,
        rows,
        columns,
        depth,
        units,
        gathered,
        window is not None,
        by_depth,
        streamable=target.traits.known_fragments and by_depth and whole and not is_symbolic(depth),
        taps=math.prod(window.size) if window else 1,
        patches=winograd.patches(a, b, window) if window and not (units or gathered) else 0,
        bits=packing.bits if packing else 0,
    )
    tiles = target.tuned.get(problem) or builder.choose(
        ("tiling", units, depth),
        lambda: tiling.choose(hinted(problem), target.traits),
        lambda earlier: earlier.suits(problem) and borrowable(earlier.splits, output.size),
    )
    if isinstance(tiles, winograd.WinogradTiling):
        assert window is not None
        skips_padding = terms is not None and terms.skips_padding
        return builder.emit(winograd.Winograd(problem, tiles, window, skips_padding), [a, b], output)
    tiles = tiles.covering(depth, target.traits) if is_symbolic(depth) else tiles.filled(depth)
    kernel = TiledMatMul(problem, tiles, window, groups > 1, packing, terms)
    if tiles.splits == 1:
        return builder.emit(kernel, operands, output)
    partials = builder.emit(kernel, operands, builder.temporary(FLOAT32, (tiles.splits, output.size)))
    total = ReduceAxis("add", tiles.splits, output.size, tiles.splits, floats=True, product=kernel.choice)
    return builder.emit(total, [partials], output)
