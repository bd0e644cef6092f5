"""Keeps one copy of tied embeddings: a lookup table that is also, transposed, the weights of a matmul."""

from collections.abc import Sequence

from vkinfer import ops
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value, apply, digest
from vkinfer.ops.indexing import Take, TakeWeights
from vkinfer.ops.linalg import MatMul


def tied_rule(order: Sequence[Value]) -> RewriteRule:
    """Return a rule that replaces a lookup of rows in such a table by a lookup of columns in those weights."""
    matmuls = (value for value in order if isinstance(value.op, MatMul) and value.dtype in SINGLE_OR_LESS)
    weights = {b.shape: b for _, b in (value.inputs for value in matmuls) if b.is_constant and b.rank == 2}

    def replace(value: Value, _: Value) -> Value | None:
        if not (isinstance(value.op, Take) and value.op.axis == 0):
            return None
        table, indices = value.inputs
        tied = weights.get(table.shape[::-1]) if table.is_constant else None
        if tied is None or digest(ops.move_axis(tied, 0, 1)) != digest(table):
            return None
        op = TakeWeights(1, value.op.checked)
        columns = apply(op, [tied, ops.reshape(indices, (-1,))], value.dtype, (tied.shape[0], indices.size))
        return ops.reshape(ops.move_axis(columns, 0, 1), value.shape)

    return replace
