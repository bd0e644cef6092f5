"""The planners of matrix products, and the kernel for the dtypes that the tiled product does not take."""

import math
from dataclasses import dataclass

from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.matmul.gemv import emit_gemv
from vkinfer.kernels.matmul.packed_weights import packed_operands
from vkinfer.kernels.matmul.tiled import multiply, right_operand
from vkinfer.kernels.reduce.axis import ReduceAxis
from vkinfer.ops import reshape
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.prologue_matmul import PrologueMatMul

WIDE_SPLIT_DEPTH = 8192
"""Bounds a thread's loop, which old drivers cut short."""


@dataclass(frozen=True)
class WideMatMul(Kernel):
    """A [*batch, rows, depth] times B [*batch, depth, columns], into [splits, *batch, rows, columns]."""

    def launch(self, job: Job, traits: Traits) -> Launch:
        a, b = job.inputs
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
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
                "depth": depth,
                "split_depth": WIDE_SPLIT_DEPTH,
                "a_row_pitch": a.strides[-2],
                "a_pitch": a.strides[-1],
                "b_depth_pitch": b.strides[-2],
                "b_column_pitch": b.strides[-1],
            },
            flops=2 * batches * rows * columns * depth,
        )


@planner(MatMul)
def plan_matmul(_: MatMul, value: Value, builder: Builder) -> View:
    """Fold A's batches into its rows when they share B, which fills tiles better."""
    left, right = value.inputs
    tiled = value.dtype in SINGLE_OR_LESS
    a = builder.view(left)
    b = right_operand(right, builder) if tiled else builder.view(right)
    if tiled and a.strides[-1] != 1 and a.shape[-1] % 4 == 0 and b.shape[-1] >= 64:
        a = builder.dense(a)
    stacked = a.reshaped((a.size // a.shape[-1], a.shape[-1])) if math.prod(b.shape[:-2]) == 1 else None
    if stacked is not None:
        a, b = stacked, b.transposed([right.rank - 2, right.rank - 1])
    else:
        a, b = (view.broadcast(value.shape[:-2] + view.shape[-2:]) for view in (a, b))
    output = builder.temporary(value.dtype, value.shape)
    if tiled:
        return (stacked and emit_gemv(a, [b], output, builder)) or multiply(a, b, output, builder)
    splits = ceil_div(a.shape[-1], WIDE_SPLIT_DEPTH)
    if splits == 1:
        return builder.emit(WideMatMul(), [a, b], output)
    partials = builder.emit(WideMatMul(), [a, b], builder.temporary(value.dtype, (splits, value.size)))
    return builder.emit(ReduceAxis("add", splits, value.size, splits, floats=False), [partials], output)


@planner(PackedMatMul)
def plan_packed(op: PackedMatMul, value: Value, builder: Builder) -> View:
    """Read the codes as they are, with any number of rows."""
    x, packed, scales = value.inputs
    a = builder.view(reshape(x, (x.size // x.shape[-1], x.shape[-1])))
    b, own_scales = packed_operands(op, packed, scales, builder)
    output = builder.temporary(value.dtype, value.shape)
    thin = emit_gemv(a, [b, own_scales], output, builder, op)
    return thin or multiply(a, b, output, builder, packed=(op, own_scales))


@planner(PrologueMatMul)
def plan_prologue_matmul(op: PrologueMatMul, value: Value, builder: Builder) -> View:
    """Fall back on the formula if the weights do not lie in chunks."""
    x, *factors = map(builder.view, value.inputs[: 1 + op.scaled])
    packing = op.product if isinstance(op.product, PackedMatMul) else None
    if packing:
        weights = packed_operands(packing, value.inputs[-2], value.inputs[-1], builder)
    else:
        weights = [right_operand(value.inputs[-1], builder)]
    output = builder.temporary(value.dtype, value.shape)
    thin = emit_gemv(x, weights, output, builder, packing, op.norm, factors)
    return thin or builder.view(op.formula(*value.inputs))
