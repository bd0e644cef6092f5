"""The tiled matmul kernel, which also runs convolutions as implicit GEMMs."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vkinfer.core.dtypes import FLOAT32, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, ceil_div, next_power_of_two, round_up
from vkinfer.core.symbolic import always_equal, divides, hint, is_symbolic, traced_value, unguarded_max, unguarded_min
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import hinted
from vkinfer.kernels.base.encoding import Encoder, column_operands, divisor
from vkinfer.kernels.base.splits import guard_against_growth, partial_results, scaled_splits
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice
from vkinfer.kernels.map.elementwise import ElementwiseKernel
from vkinfer.kernels.matmul import bottleneck, direct, fusions, inverted_residual, tiling, winograd
from vkinfer.kernels.matmul.coopmat import allows_half, coopmat_constants, uses_coopmat
from vkinfer.kernels.matmul.expand_depthwise import ExpandDepthwise
from vkinfer.kernels.matmul.geometry import implicit_gemm_params
from vkinfer.kernels.matmul.packed_weights import allows_float16_inputs, packing_constants, profile_name
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.kernels.matmul.split_b import SplitB, split_words
from vkinfer.kernels.reduce.axis import ReduceAxis
from vkinfer.ops import move_axis, pad
from vkinfer.ops.convolution import Window
from vkinfer.ops.packed import PackedMatMul

MIN_HALF_K = 64
"""A shorter K gains nothing from packed float16 arithmetic, because loads and stores take the time."""
_FEW_WEIGHTS, _MAX_WARMING_LOADS = 1 << 17, 8


def _is_contiguous(view: View, axis: int) -> bool:
    return always_equal(view.strides[axis], 1)


def _has_chunks(view: View, k_axis: int, float16: bool) -> bool:
    """Tell whether the view can be read in whole, aligned vector loads along `k_axis`."""
    return divides(chunk_width(float16), view.shape[k_axis]) and view.has_chunks(k_axis, chunk_width(float16))


def _suits_half(size_k: int, dtype: DType, target: Target) -> bool:
    """Tell whether a matmul runs in packed float16 arithmetic if its B is K-major."""
    long = not is_symbolic(size_k) and size_k >= MIN_HALF_K and size_k % WIDEST_CHUNK == 0
    return long and allows_half(dtype, target) and tiling.has_half_tiling(target.traits)


class ConvTerms(NamedTuple):
    """Says which terms of an implicit GEMM belong to the convolution, where zeros were added to fill its tiles.

    An added zero times an infinity is NaN, which the convolution itself would not give. So the shaders compute a result
    that is NaN again, from the convolution's own terms alone.
    """

    group_channels: int
    group_filters: int
    """The two above are the size of a group before groups were merged. A filter reads only its own group's channels."""
    last_channels: int
    """The real channels in a window's last column. With pixels packed in pairs, that column may be half padding."""
    skips_padding: bool
    """Whether taps that fall in the image's padding are left out."""


@dataclass(frozen=True)
class TiledMatMul(Kernel):
    """Multiplies A [*batch, rows, K] by B [*batch, K, columns].

    With a `window` it is an implicit GEMM: A is an image [group, batch, *space, channels], and each window of it is a
    row. With `interleaved`, the result is [rows, batch, columns], which puts a grouped convolution's channels last.
    With an `F16x3Tiling`, a third input holds the result of `SplitB`.
    """

    problem: MatMulProblem
    tiles: tiling.Tiling
    splits: int
    """Takes the place of `tiles.splits`, from which it differs only in a symbolic plan."""
    window: Window | None
    interleaved: bool
    packing: PackedMatMul | None = None
    """If set, B holds packed quantised weights [bytes, columns], and a third input holds their scales."""
    terms: ConvTerms | None = None

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.tiles)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return allows_float16_inputs(self.packing)

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        # As float16, rows that are not a multiple of four long would be stored half a word at a time, by atomics.
        return "always" if always_equal(self.splits, 1) and divides(4, self.problem.columns) else "never"

    @property
    def is_plain_product(self) -> bool:
        return self._has_plain_operands and always_equal(self.splits, 1)

    @property
    def stem(self) -> Window | None:
        return self.window if self.problem.is_stem else None

    @property
    def _has_plain_operands(self) -> bool:
        plain = not (self.window or self.packing or self.terms)
        return plain and always_equal(self.problem.batches, 1) and not is_symbolic(self.problem.size_k)

    def absorb(self, producer: Job, job: Job, traits: Traits) -> Job | None:
        if producer.kernel == ElementwiseKernel(wide=False) and self._has_plain_operands:
            return fusions.with_prologue(producer, job, self.problem, self.tiles, traits)
        if isinstance(producer.kernel, ExpandDepthwise) and self.is_plain_product:
            return inverted_residual.fused(producer, job, traits)
        is_pair = producer.kernel.is_plain_product and self.is_plain_product
        return bottleneck.fused(producer, job, traits) if is_pair else None

    def gated(self, job: Job, gating: Job) -> Job | None:
        """Merge this kernel's job with elementwise ops that read two parts of its result, if it can run them."""
        is_whole = always_equal(self.splits, 1) and always_equal(self.problem.batches, 1) and not self.terms
        return fusions.gated(job, gating, self.problem) if self.tiles.coopmat_regs and is_whole else None

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b, *more = job.own_inputs
        problem, tiles = self.problem, replace(self.tiles, splits=self.splits)
        b_k_major, float16 = problem.b_k_major, problem.coopmat or problem.half
        b_has_chunks = _has_chunks(b, -2, float16) if b_k_major else b.has_chunks(-1, chunk_width(float16))
        encoder = Encoder(job, traits, aligned=divides(4, problem.columns))
        encoder.read_batches(a, len(b.shape) - 2, chunks=not problem.scalar_a)
        encoder.read_batches(b, len(b.shape) - 2, chunks=b_has_chunks)
        constants = {"TILE_M": tiles.m, "TILE_N": tiles.n, "TILE_K": tiles.k, "K_SLICES": tiles.k_slices}
        constants |= {"SPATIAL": max(len(self.window.size), 2) if self.window else 0, "B_K_MAJOR": b_k_major}
        constants |= {"LEAN": traits.family.lean_code, "SUBPIXEL": problem.subpixel}
        # With a symbolic K a split may be empty, so its loads always need their bounds checks.
        constants |= {"EVEN_K": not is_symbolic(problem.size_k) and problem.size_k % tiles.k == 0}
        params = {
            **self._matrix_params(a, b),
            **(implicit_gemm_params(a, self.window, a.shape[-1]) if self.window else {}),
        }
        from_registers = tiles.coopmat_regs or isinstance(tiles, tiling.StreamTiling)
        if from_registers:
            constants["OUTPUT_CHUNKS"] = divides(8, problem.columns) and _has_chunks(job.output.merged(), -1, True)
        if job.right_result:
            columns = problem.columns // 2
            constants |= {"GATED": True, "OUTPUT_CHUNKS": False}
            constants["COLUMN_OPERANDS"] = column_operands(job, columns, problem.columns)
            params |= {"columns": columns, "output_row_pitch": columns}
        elif from_registers or job.prologue:
            constants["COLUMN_OPERANDS"] = column_operands(job, self._output_row_pitch, problem.size_k)
        if tiles.coopmat_regs and (loads := self._warming_loads(b, traits)):
            constants["WARMING_LOADS"], params["weight_count"] = loads, b.size
        for view in more:
            encoder.read_batches(view, 0, chunks=True)
        if self.packing:
            constants |= packing_constants(self.packing, more[0])
            params["scale_pitch"] = more[0].strides[0]
        if self.terms:
            constants |= {"RECOMPUTE_NANS": True, "SKIPS_PADDING": self.terms.skips_padding}
            params |= {name: getattr(self.terms, name) for name in ("group_channels", "group_filters", "last_channels")}
        kind, makes_a = "conv" if self.window else "matmul", None if job.right_result else job.prologue
        return encoder.launch(
            tiles.shader(problem.coopmat),
            name=profile_name(kind, problem.rows, problem.columns, problem.size_k, self.packing),
            threads=tiles.threads(problem.coopmat, traits),
            groups=tiles.groups(problem),
            constants=constants | self._shader_constants(traits),
            params=params,
            flops=2 * problem.batches * problem.rows * problem.columns * problem.size_k,
            program=True,
            narrows=problem.coopmat and makes_a is not None and makes_a.result.dtype == FLOAT32,
        )

    @property
    def _output_row_pitch(self) -> int:
        return self.problem.columns * (self.problem.batches if self.interleaved else 1)

    def _warming_loads(self, b: View, traits: Traits) -> int:
        """Return the loads for each thread that bring all the weights into the cache, or 0 if that gains nothing."""
        if self.packing or b.storage.constant is None or not b.transposed(b.memory_order).is_whole:
            return 0
        groups = hint(self.tiles.groups(self.problem))
        loads = next_power_of_two(ceil_div(b.size, 32 * max(groups, 1) * self.tiles.threads(True, traits)))
        is_small = groups <= 2 * traits.compute_units and self.tiles.m <= 64
        return loads if is_small and b.size > _FEW_WEIGHTS and loads <= _MAX_WARMING_LOADS else 0

    def _shader_constants(self, traits: Traits) -> dict[str, int]:
        tiles = self.tiles
        if tiles.coopmat_regs or isinstance(tiles, tiling.Bf16x6Tiling):
            return coopmat_constants(traits)
        if isinstance(tiles, tiling.StreamTiling):
            return coopmat_constants(traits) | {"TILE_K": round_up(self.problem.size_k, 32), "EVEN_K": False}
        if not self.problem.coopmat:
            return {"THREAD_ROWS": tiles.m // tiles.workers_m, "THREAD_QUADS": tiles.n // tiles.workers_n // 4}
        subgroups = {
            "SUBGROUPS_M": tiles.workers_m,
            "SUBGROUPS_N": tiles.workers_n,
            "ROUND": tiles.fragment_rows_per_round(traits),
        }
        return coopmat_constants(traits) | subgroups

    def _matrix_params(self, a: View, b: View) -> dict[str, int | Shape]:
        problem, tiles = self.problem, replace(self.tiles, splits=self.splits)
        return {
            "tiles_n": divisor(ceil_div(problem.columns, tiles.n)),
            "tiles_m": divisor(ceil_div(problem.rows, tiles.m)),
            "splits": divisor(tiles.splits),
            "rows": problem.rows,
            "columns": problem.columns,
            "size_k": problem.size_k,
            "k_per_split": tiles.k_per_split(problem.size_k),
            "a_row_pitch": a.strides[1 if self.window else -2],
            "a_k_pitch": a.strides[-1],
            "b_k_pitch": b.strides[-2],
            "b_column_pitch": b.strides[-1],
            "output_batch_pitch": problem.columns * (1 if self.interleaved else problem.rows),
            "output_row_pitch": self._output_row_pitch,
            "split_pitch": problem.batches * problem.rows * problem.columns,
            "groups": tiles.groups(problem),
        }


def right_operand(b: Value, builder: Builder, *, scalar_a: bool = False) -> View:
    """Lay out B [..., K, columns] for vector loads. `scalar_a` says that no layout of A can have chunks of eight.

    The layout of weights depends on no input's shape, so all the plans of a model share one copy on the device.
    """
    coopmat = uses_coopmat(b.dtype, builder.target)
    chunk, last, (size_k, columns) = chunk_width(coopmat), b.rank - 1, b.shape[-2:]
    half = not scalar_a and _suits_half(size_k, b.dtype, builder.target)
    if not b.is_constant:
        view = builder.view(b)
        in_place = _is_contiguous(view, -1) or ((coopmat or half) and _is_contiguous(view, -2))
        return view if in_place else builder.dense(view)
    # The shaders that load B into registers need it K-major. So are weights with a long K and few columns, which mostly
    # get narrow tiles, whose rows would be too short to load well.
    in_registers = builder.target.traits.known_fragments
    if half or (coopmat and size_k % chunk == 0 and (in_registers or size_k >= max(512, 2 * columns))):
        return builder.view(move_axis(b, -1, -2)).transposed([*range(last - 1), last, last - 1])
    padded = pad(b, [(0, 0)] * last + [(0, -columns % chunk)])
    return builder.view(padded).sliced(last, 0, columns)


def emit_tiled_matmul(
    a: View,
    b: View,
    output: View,
    builder: Builder,
    window: Window | None = None,
    groups: int = 1,
    packed: tuple[PackedMatMul, View] | None = None,
    terms: ConvTerms | None = None,
    filters: Value | None = None,
    *,
    subpixel: bool = False,
    is_stem: bool = False,
) -> View:
    """Emit a tiled matmul of views that have the same batch axes, and with split-K the kernel that adds the splits.

    `window`, `groups`, `terms`, `subpixel` and `is_stem` describe a convolution, and `filters` are the weights of which
    B is a view. If B holds quantised weights, `packed` gives their format and their scales.
    """
    target = builder.target
    coopmat = uses_coopmat(output.storage.dtype, target)
    batches, (size_k, columns) = math.prod(b.shape[:-2]), b.shape[-2:]
    rows = output.size // (batches * columns)
    operands, packing = [a, b], None
    along_k = _is_contiguous(b, -2) and not _is_contiguous(b, -1)
    if packed:
        operands, packing, size_k, along_k = [a, b, packed[1]], packed[0], a.shape[-1], True
    half = along_k and allows_float16_inputs(packing) and _suits_half(size_k, output.storage.dtype, target)
    scalar_a, b_k_major = not _has_chunks(a, -1, coopmat or half), along_k and (coopmat or half or bool(packed))
    b_has_chunks = packing.block % (2 * chunk_width(coopmat)) == 0 if packing else _has_chunks(b, -2, coopmat)
    chunks_along_k = not scalar_a and b_has_chunks
    allows_bf16x6 = not (coopmat or b_k_major or is_symbolic(size_k)) and b.has_chunks(-1, 4)
    has_direct_weights = filters is not None and filters.is_constant if coopmat else allows_bf16x6 and not subpixel
    is_direct = has_direct_weights and not scalar_a and terms is None and (groups == 1 or subpixel)
    problem = MatMulProblem(
        batches,
        rows,
        columns,
        size_k,
        coopmat,
        scalar_a,
        window is not None,
        b_k_major,
        allows_coopmat_regs=target.traits.known_fragments and b_k_major and chunks_along_k and not is_symbolic(size_k),
        taps=math.prod(window.size) if window else 1,
        patches=winograd.count_patches(a, b, window, half) if window and not (coopmat or scalar_a) else 0,
        bits=packing.bits if packing else 0,
        half=half,
        allows_bf16x6=allows_bf16x6,
        subpixel=subpixel,
        is_stem=is_stem,
        **(direct.output_sizes(a, window, target.traits) if window and is_direct else {}),
    )
    tiles = target.tuned.get(problem) or tiling.choose(hinted(problem), target.traits)
    if isinstance(tiles, winograd.WinogradTiling):
        assert window is not None
        skips_padding = terms is not None and terms.skips_padding
        return builder.emit(winograd.Winograd(problem, tiles, window, skips_padding), [a, b], output)
    if isinstance(tiles, tiling.Tiling) and not is_symbolic(size_k):
        tiles = tiles.without_empty_splits(size_k)
    if tiles.splits > tiling.least_splits(hint(size_k), target.traits):
        guard_against_growth(output.size)
    kernel: TiledMatMul | direct.DirectConv
    if isinstance(tiles, direct.DirectTiling):
        assert window is not None
        assert filters is not None
        kernel, splits, least = direct.DirectConv(problem, tiles, window), tiles.splits, tiles.splits
        operands = [a, b if tiles.bf16x6 else builder.dense(builder.view(direct.in_fragments(filters)))]
    else:
        splits, least = _splits(tiles, size_k, output.size, target.traits)
        if isinstance(tiles, tiling.Bf16x6Tiling) and terms is None:
            terms = ConvTerms(a.shape[-1], columns, a.shape[-1], skips_padding=False)
        kernel = TiledMatMul(problem, tiles, splits, window, groups > 1, packing, terms)
        if isinstance(tiles, tiling.F16x3Tiling):
            pieces = builder.temporary(FLOAT32, (split_words(problem),))
            operands.append(builder.emit(SplitB(kernel.choice), [b], pieces))
    if always_equal(splits, 1):
        return builder.emit(kernel, operands, output)
    partials = partial_results(builder, (splits, output.size), tiles.splits, output.size, least)
    total = ReduceAxis("add", splits, output.size, splits, floats=True, matmul=kernel.choice)
    return builder.emit(total, [builder.emit(kernel, operands, partials)], output)


def _splits(tiles: tiling.Tiling, size_k: int, results: int, traits: Traits) -> tuple[int, int]:
    """Return the number of splits in each call, and the least that K demands. Both may be symbolic."""
    if not is_symbolic(size_k):
        least = min(tiling.least_splits(size_k, traits), tiles.splits)
        wanted = unguarded_max(scaled_splits(tiles.splits, results), least)
        if not is_symbolic(wanted):
            return wanted, least
        # The shader that keeps B in registers cannot run an empty split.
        return unguarded_max(unguarded_min(tiling.nonempty_splits(tiles, wanted, size_k), tiles.splits), 1), least
    # A guard against a very long K saves every shorter one a second launch.
    limit = tiling.max_k_per_split(traits)
    if tiles.splits == 1 and traced_value(size_k) <= limit and size_k <= limit:
        return 1, 1
    least = tiling.least_splits(size_k, traits)
    return unguarded_max(scaled_splits(tiles.splits, results), least), least
