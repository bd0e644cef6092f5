"""Merges a tiled matmul with elementwise ops that its epilogue cannot take: those before it, and a gating after it."""

from dataclasses import replace

from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import always_equal, divides, hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import repeats_in_rows
from vkinfer.kernels.base.storage import View, chunk_width, same_layout
from vkinfer.kernels.base.task import Job
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.kernels.matmul.tiling import StreamTiling, Tiling

_WITH_PROLOGUE = ("matmul_coopmat", "matmul_fma", "matmul_stream")
_ROUND_TRIP_OPS, _LAUNCH_OPS, _CONVERSION_OPS = 24, 100_000, 3
"""In the time of elementwise ops: storing an element and loading it again, a launch on one compute unit, and decoding
and encoding an element."""


def with_prologue(ops: Job, matmul: Job, problem: MatMulProblem, tiles: Tiling, traits: Traits) -> Job | None:
    """Let the matmul load the main operand of the ops that make A, and apply them to each chunk, if that is faster."""
    a, b = matmul.inputs
    if problem.scalar_a or tiles.shader(problem.coopmat) not in _WITH_PROLOGUE or traits.family.lean_code:
        return None
    # Each workgroup of a row of tiles does the ops again, and without shared memory each subgroup.
    repeats = ceil_div(hint(problem.columns), tiles.n) * (tiles.workers_n if isinstance(tiles, StreamTiling) else 1)
    saved = _ROUND_TRIP_OPS + _LAUNCH_OPS * traits.compute_units // max(hint(a.size), 1)
    whole = [view for view in ops.operands if not any(always_equal(x, 0) for x in view.merged().strides)]
    if repeats * (len(ops.steps) + _CONVERSION_OPS) > saved or len(whole) != 1:
        return None
    source, dtypes = whole[0].reshaped(a.shape), (FLOAT16,) if problem.coopmat else (FLOAT16, FLOAT32)
    if not (source and source.has_chunks(-1, chunk_width(problem.coopmat)) and source.storage.stored_dtype in dtypes):
        return None
    prologue, (loaded,) = ops.from_registers(whole)
    return replace(matmul, inputs=(source, b)).after(replace(prologue, result=loaded))


def gated(matmul: Job, gating: Job, problem: MatMulProblem) -> Job | None:
    """Let the matmul run ops that combine the left and the right half of its columns, as GEGLU and SwiGLU do."""
    product, half = matmul.output.storage, problem.columns // 2
    halves = sorted((view for view in gating.operands if view.storage is product), key=lambda view: hint(view.offset))
    if not divides(8, problem.columns) or not all(repeats_in_rows(view, problem.columns) for view in matmul.operands):
        return None
    whole = View.dense(product, (problem.rows, problem.columns))
    wanted = [whole.sliced(1, start, half).merged() for start in (0, half)]
    if not all(same_layout(view.merged(), other) for view, other in zip(halves, wanted, strict=True)):
        return None
    epilogue, (left, right) = gating.from_registers(halves)
    return replace(epilogue, kernel=matmul.kernel, inputs=matmul.inputs, result=left, right_result=right).after(matmul)
