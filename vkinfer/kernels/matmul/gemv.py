"""The GEMV kernel: a matmul with few rows, as in decoding, whose time goes into reading the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import FLOAT32, DType
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.symbolic import always_equal, divides, hint, is_symbolic, lower_bound, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import hinted
from vkinfer.kernels.base.encoding import Encoder
from vkinfer.kernels.base.splits import guard_against_growth
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice
from vkinfer.kernels.base.teams import team_variant
from vkinfer.kernels.matmul import gemv_configs
from vkinfer.kernels.matmul.coopmat import uses_coopmat
from vkinfer.kernels.matmul.packed_weights import allows_float16_inputs, packing_constants, profile_name
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.reductions import Normalize

SHADER, COOPMAT_SHADER = "gemv", "gemv_coopmat"
MAX_ROWS, MAX_ROWS_WITH_COOPMAT = 8, 4
"""With more rows the tiled kernels are faster, even though a norm or a split-K sum then needs a launch of its own."""
MIN_K, MAX_K = 64, 1 << 15
"""A shorter K would leave most threads idle, and a longer one is better served by split-K."""


def _typical(rows: int) -> int:
    return min(hint(rows), upper_bound(rows))


def suits_gemv(rows: int, size_k: int, dtype: DType, target: Target) -> bool:
    """Tell whether a matmul's sizes suit the GEMV kernel. Rows beyond their hint are taken in blocks."""
    max_rows = MAX_ROWS_WITH_COOPMAT if uses_coopmat(dtype, target) else MAX_ROWS
    return _typical(rows) <= max_rows and not is_symbolic(size_k) and size_k % 4 == 0 and MIN_K <= size_k <= MAX_K


@dataclass(frozen=True)
class Gemv(Kernel):
    """Multiplies A [rows, K] by B [K, columns], after an optional prologue on A.

    The inputs are A, B, then B's scales if B is quantised, and then A's factors if there are any. The prologue applies
    `norm` to each row, and then the factors, as `PrologueMatMul` describes.
    """

    problem: gemv_configs.GemvProblem
    config: gemv_configs.GemvConfig | gemv_configs.CoopmatConfig
    packing: PackedMatMul | None
    norm: Normalize | None

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.config)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return allows_float16_inputs(self.packing)

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if divides(4, self.problem.columns) else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b, *others = job.inputs
        problem, config, rows = self.problem, self.config, a.shape[0]
        encoder = Encoder(job, traits, aligned=always_equal(rows, 1) or divides(4, problem.columns))
        for view in job.inputs:
            encoder.read_batches(view, 0, chunks=True)
        if isinstance(config, gemv_configs.CoopmatConfig):
            shader, constants = COOPMAT_SHADER, {"SIZE_K": problem.size_k}
        else:
            shader, constants = team_variant(SHADER, traits)
            constants |= {"CHUNK": config.chunk, "B_K_MAJOR": problem.b_k_major}
            constants["MULTIPLE_TILES"] = problem.size_k > config.tile_k(problem)
            constants |= {"COLUMNS": config.columns, "LOADS": config.loads}
        constants |= {"ROWS": problem.rows, "THREADS_K": config.threads_k}
        groups = config.groups(problem)
        if upper_bound(rows) > problem.rows:
            constants["ROW_BLOCKS"] = True
            groups *= ceil_div(rows, problem.rows)
        sizes = {"groups": groups, "rows": rows, "columns": problem.columns, "size_k": problem.size_k}
        sizes |= {"a_row_pitch": a.strides[0], "b_pitch": b.strides[problem.b_k_major]}
        if self.packing:
            scales = others.pop(0)
            constants |= packing_constants(self.packing, scales)
            sizes["scale_pitch"] = scales.strides[0]
        for factors in others:
            constants["FACTORS"] = factors.shape[1]
            sizes |= {"factor_pitch": factors.strides[0], "shift_offset": factors.strides[1]}
        return encoder.launch(
            shader,
            name=profile_name("matmul", rows, problem.columns, problem.size_k, self.packing),
            threads=config.threads,
            groups=groups,
            constants={**constants, "NORM": 1 + self.norm.center if self.norm else 0},
            params={**sizes, "epsilon": self.norm.epsilon if self.norm else 0.0},
            flops=2 * rows * problem.columns * problem.size_k,
            program=True,
            narrows=shader == COOPMAT_SHADER,
        )


def _allows_coopmat(a: View, b: View, packing: PackedMatMul, target: Target) -> bool:
    """Tell whether whole runs of the weights can be read by vector loads, and lie in whole blocks or in one."""
    run = gemv_configs.RUN
    in_runs = a.shape[1] % run == 0 and max(run, packing.block) % min(run, packing.block) == 0
    aligned = b.has_chunks(0, math.gcd(run * packing.bits // 8, 16))
    return in_runs and aligned and target.half and target.traits.known_fragments and uses_coopmat(FLOAT32, target)


def _problem(a: View, b: View, packing: PackedMatMul | None, target: Target) -> gemv_configs.GemvProblem | None:
    """Describe the matmul, or return None if its weights cannot be read by vector loads."""
    (rows, size_k), columns, storage = a.shape, b.shape[1], b.storage
    sizes = next_power_of_two(_typical(rows)), columns, size_k
    if packing:
        most = 16 if packing.straddles else 128 // packing.bits
        chunk, coopmat = math.gcd(packing.block, most), _allows_coopmat(a, b, packing, target)
        return gemv_configs.GemvProblem(*sizes, packing.bits, chunk, b_k_major=True, allows_coopmat=coopmat)
    as_float16 = target.half and storage.constant is not None and storage.dtype == FLOAT32
    bits = 16 if as_float16 else 8 * storage.dtype.itemsize
    for chunk in (128 // bits, 4) if min(map(lower_bound, b.strides)) >= 0 else ():
        if size_k % chunk == 0 and b.has_chunks(0, chunk):
            return gemv_configs.GemvProblem(*sizes, bits, chunk, b_k_major=True)
        if b.has_chunks(1, chunk):
            return gemv_configs.GemvProblem(*sizes, bits, chunk, b_k_major=False)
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
    """Emit the matmul as a GEMV, or return None to leave it to the tiled kernels.

    `weights` holds B, and then its scales if B is quantised.
    """
    target = builder.target
    suitable = suits_gemv(a.shape[0], a.shape[1], output.storage.dtype, target)
    problem = _problem(a, weights[0], packing, target) if suitable else None
    if problem is None:
        return None
    if is_symbolic(a.shape[0]):
        guard_against_growth(output.size)
    tuned = target.tuned.get(problem)
    is_config = isinstance(tuned, (gemv_configs.GemvConfig, gemv_configs.CoopmatConfig))
    config = tuned if is_config else gemv_configs.choose(hinted(problem), target.traits)
    if config is None:
        return None
    a, *factors = (builder.aligned(view, 4) for view in (a, *factors))
    factors = [view.broadcast(a.shape[:1] + view.shape[1:]) for view in factors]
    return builder.emit(Gemv(problem, config, packing, norm), [a, *weights, *factors], output)
