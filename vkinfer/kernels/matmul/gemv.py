"""The product of a few rows and a matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from vkinfer.core.dtypes import FLOAT32, DType
from vkinfer.core.shapes import next_power_of_two
from vkinfer.core.symbolic import always_equal, divides, is_symbolic, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice
from vkinfer.kernels.matmul import gemv_configs
from vkinfer.kernels.matmul.packed_weights import code_constants, may_narrow, product_name
from vkinfer.kernels.matmul.tiled import uses_coopmat
from vkinfer.kernels.reduce.axis import team_variant
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.reductions import Normalize

SHADER = "gemv"
FEW_ROWS, FEW_ROWS_WITH_UNITS = 8, 4
"""Past these, the tiled kernels take less time, even with a norm or a sum of splits in a launch of its own."""
MIN_DEPTH, MAX_DEPTH = 64, 1 << 15
"""A shallower product would leave most of a team idle, and a deeper one is worth splitting."""

_Way: TypeAlias = tuple[gemv_configs.GemvProblem, gemv_configs.GemvConfig] | tuple[()]
CHOICE = "vector"
TILES: _Way = ()
"""The choice to leave a product to the tiled kernels. Other sizes may borrow it, like any other."""


def suits_gemv(rows: int, depth: int, columns: int, dtype: DType, target: Target) -> bool:
    """Tell whether a product's sizes suit this kernel."""
    fixed = not (is_symbolic(depth) or is_symbolic(columns))
    few = FEW_ROWS_WITH_UNITS if uses_coopmat(dtype, target) else FEW_ROWS
    return upper_bound(rows) <= few and fixed and depth % 4 == 0 and MIN_DEPTH <= depth <= MAX_DEPTH


@dataclass(frozen=True)
class Gemv(Kernel):
    """A [rows, depth] times B [depth, columns], with B's scales if it is packed, and then perhaps A's factors."""

    problem: gemv_configs.GemvProblem
    sweep: gemv_configs.GemvConfig
    packing: PackedMatMul | None
    norm: Normalize | None

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.sweep)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return may_narrow(self.packing)

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if divides(4, self.problem.columns) else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b, *others = job.inputs
        problem, sweep, rows = self.problem, self.sweep, a.shape[0]
        encoder = Encoder(job, traits, aligned=always_equal(rows, 1) or divides(4, problem.columns))
        for view in job.inputs:
            encoder.read_batches(view, 0, chunks=True)
        shader, constants = team_variant(SHADER, traits)
        constants |= {"ROWS": problem.rows, "COLUMNS": sweep.columns, "TEAM": sweep.team, "LOADS": sweep.loads}
        constants |= {"CHUNK": sweep.chunk, "BY_DEPTH": problem.by_depth, "LONG": problem.depth > sweep.step(problem)}
        sizes = {"groups": sweep.groups(problem), "rows": rows, "columns": problem.columns, "depth": problem.depth}
        sizes |= {"a_pitch": a.strides[0], "b_pitch": b.strides[problem.by_depth]}
        if self.packing:
            scales = others.pop(0)
            constants |= code_constants(self.packing, scales)
            sizes["scale_pitch"] = scales.strides[0]
        for factors in others:
            constants["FACTORS"] = factors.shape[1]
            sizes |= {"factor_pitch": factors.strides[0], "shift_offset": factors.strides[1]}
        return encoder.launch(
            shader,
            name=product_name("matmul", rows, problem.columns, problem.depth, self.packing),
            threads=sweep.threads,
            groups=sweep.groups(problem),
            constants={**constants, "NORM": 1 + self.norm.center if self.norm else 0},
            params={**sizes, "epsilon": self.norm.epsilon if self.norm else 0.0},
            flops=2 * rows * problem.columns * problem.depth,
            program=True,
        )


def _problem(a: View, b: View, packing: PackedMatMul | None, target: Target) -> gemv_configs.GemvProblem | None:
    """Describe the product, if its weights can be read in chunks."""
    (rows, depth), columns, storage = a.shape, b.shape[1], b.storage
    sizes = next_power_of_two(upper_bound(rows)), columns, depth
    if packing:
        return gemv_configs.GemvProblem(
            *sizes, packing.bits, math.gcd(packing.block, 128 // packing.bits), by_depth=True
        )
    narrowed = target.half and storage.constant is not None and storage.dtype == FLOAT32
    bits = 16 if narrowed else 8 * storage.dtype.itemsize
    for chunk in (128 // bits, 4) if min(b.strides) >= 0 else ():
        if depth % chunk == 0 and b.has_chunks(0, chunk):
            return gemv_configs.GemvProblem(*sizes, bits, chunk, by_depth=True)
        if b.has_chunks(1, chunk):
            return gemv_configs.GemvProblem(*sizes, bits, chunk, by_depth=False)
    return None


def emit_gemv(
    a: View,
    weights: Sequence[View],
    output: View,
    builder: Builder,
    packing: PackedMatMul | None = None,
    norm: Normalize | None = None,
    factors: Sequence[View] = (),
) -> View | None:
    """Emit the product of two matrices if this kernel suits it. `weights` are B, and its scales if it is packed."""
    target = builder.target
    thin = suits_gemv(a.shape[0], a.shape[1], weights[0].shape[1], output.storage.dtype, target)
    problem = _problem(a, weights[0], packing, target) if thin else None

    def best() -> _Way:
        return TILES if problem is None else (problem, gemv_configs.choose(problem, target.traits))

    def usable(earlier: _Way) -> bool:
        if not earlier or problem is None:
            return not earlier
        return earlier[0] == replace(problem, rows=max(problem.rows, earlier[0].rows))

    tuned = problem and target.tuned.get(problem)
    way = (
        (problem, tuned)
        if problem and isinstance(tuned, gemv_configs.GemvConfig)
        else builder.choose(CHOICE, best, usable)
    )
    if not way:
        return None
    a, *factors = (builder.aligned(view, 4) for view in (a, *factors))
    factors = [view.broadcast(a.shape[:1] + view.shape[1:]) for view in factors]
    return builder.emit(Gemv(*way, packing, norm), [a, *weights, *factors], output)
