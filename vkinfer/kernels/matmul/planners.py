"""The planners of the matmul primitives, and a simple kernel for the dtypes that the tiled one does not handle."""

import math
from dataclasses import dataclass

from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import always_equal, divides, hint, unguarded_max
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.matmul.gemv import emit_gemv
from vkinfer.kernels.matmul.packed_weights import packed_operands
from vkinfer.kernels.matmul.tiled import emit_tiled_matmul, right_operand
from vkinfer.kernels.reduce.axis import ReduceAxis
from vkinfer.ops import reshape
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.prologue_matmul import PrologueMatMul

FEW_ROWS = 128
"""Batches with fewer rows leave large tiles part empty, so they are stacked even if that takes a copy."""
WIDE_K_PER_SPLIT = 8192
"""Bounds a thread's loop, because old drivers end long loops early."""


@dataclass(frozen=True)
class WideMatMul(Kernel):
    """Multiplies A [*batch, rows, K] by B [*batch, K, columns] in any dtype, into [splits, *batch, rows, columns]."""

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b = job.inputs
        (rows, size_k), columns = a.shape[-2:], b.shape[-1]
        batches, quads = math.prod(a.shape[:-2]), ceil_div(columns, 4)
        threads, total = threads_for(traits, 64), job.output.size // columns * quads
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, len(view.shape) - 2, chunks=False)
        return encoder.launch(
            "matmul_wide",
            threads=threads,
            groups=ceil_div(total, threads),
            params={
                "quads": divisor(quads),
                "rows": divisor(rows),
                "batches": divisor(batches),
                "total": total,
                "columns": columns,
                "size_k": size_k,
                "k_per_split": WIDE_K_PER_SPLIT,
                "a_row_pitch": a.strides[-2],
                "a_k_pitch": a.strides[-1],
                "b_k_pitch": b.strides[-2],
                "b_column_pitch": b.strides[-1],
            },
            flops=2 * batches * rows * columns * size_k,
        )


@planner(MatMul)
def plan_matmul(_: MatMul, value: Value, builder: Builder) -> View:
    """Choose among the GEMV, tiled and wide kernels.

    If all of A's batches share one B, they are folded into A's rows, which fills tiles better.
    """
    left, right = value.inputs
    tiled = value.dtype in SINGLE_OR_LESS
    a = builder.view(left)
    b = right_operand(right, builder) if tiled else builder.view(right)
    if tiled and not always_equal(a.strides[-1], 1) and divides(4, a.shape[-1]) and hint(b.shape[-1]) >= 64:
        a = builder.dense(a)
    shares_b = always_equal(math.prod(b.shape[:-2]), 1)
    rows = (math.prod(a.shape[:-1]), a.shape[-1])
    stacked = a.reshaped(rows) if shares_b else None
    if shares_b and stacked is None and tiled and hint(a.shape[-2]) < FEW_ROWS <= hint(b.shape[-1]):
        stacked = builder.dense(a).reshaped(rows)
    if stacked is not None:
        a, b = stacked, b.transposed([right.rank - 2, right.rank - 1])
    else:
        a, b = (view.broadcast(value.shape[:-2] + view.shape[-2:]) for view in (a, b))
    output = builder.temporary(value.dtype, value.shape)
    if tiled:
        return (stacked and emit_gemv(a, [b], output, builder)) or emit_tiled_matmul(a, b, output, builder)
    splits = unguarded_max(ceil_div(a.shape[-1], WIDE_K_PER_SPLIT), 1)
    if always_equal(splits, 1):
        return builder.emit(WideMatMul(), [a, b], output)
    partials = builder.emit(WideMatMul(), [a, b], builder.temporary(value.dtype, (splits, value.size)))
    return builder.emit(ReduceAxis("add", splits, value.size, splits, floats=False), [partials], output)


@planner(PackedMatMul)
def plan_packed(op: PackedMatMul, value: Value, builder: Builder) -> View:
    """Use the GEMV kernel or a tiled one. Both read the quantised values in the layout that the model has."""
    x, packed, scales = value.inputs
    a = builder.view(reshape(x, (x.size // x.shape[-1], x.shape[-1])))
    b, own_scales = packed_operands(op, packed, scales, builder)
    output = builder.temporary(value.dtype, value.shape)
    result = emit_gemv(a, [b, own_scales], output, builder, op)
    return result or emit_tiled_matmul(a, b, output, builder, packed=(op, own_scales))


@planner(PrologueMatMul)
def plan_prologue_matmul(op: PrologueMatMul, value: Value, builder: Builder) -> View:
    """Use the GEMV kernel. If it cannot take the operands, run the prologue and the matmul separately."""
    x, *factors = map(builder.view, value.inputs[: 1 + op.scaled])
    packing = op.matmul if isinstance(op.matmul, PackedMatMul) else None
    if packing:
        weights = packed_operands(packing, value.inputs[-2], value.inputs[-1], builder)
    else:
        weights = [right_operand(value.inputs[-1], builder)]
    output = builder.temporary(value.dtype, value.shape)
    result = emit_gemv(x, weights, output, builder, packing, op.norm, factors)
    return result or builder.view(op.formula(*value.inputs))
