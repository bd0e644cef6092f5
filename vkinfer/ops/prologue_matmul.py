"""A matmul with a fused prologue: the normalisation and scaling of its left operand."""

from dataclasses import dataclass

from vkinfer.core.dtypes import FLOAT32, Array, DType
from vkinfer.core.graph import Value, apply, constant, evaluate
from vkinfer.core.primitive import Primitive
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.pointwise import cast
from vkinfer.ops.reductions import Normalize
from vkinfer.ops.views import index_axis


@dataclass(frozen=True)
class PrologueMatMul(Primitive):
    """Apply the matmul `matmul` to x [rows, K], after normalising x if `norm` is set and scaling it if `scaled` is.

    The operands are x, then the factors if `scaled` is set, then the matmul's weights. The factors have the shape
    [1 or rows, 1, K], or [1, 2, K] where the second row is a bias. The compiler creates this primitive where it finds
    that formula.
    """

    matmul: MatMul | PackedMatMul
    norm: Normalize | None
    scaled: bool
    dtype: DType

    def formula(self, x: Value, *others: Value) -> Value:
        """Return the same result, written in simpler primitives."""
        x, weights = cast(x, FLOAT32), others[self.scaled :]
        if self.norm:
            x = apply(self.norm, [x], x.dtype, x.shape)
        if self.scaled:
            factors = cast(others[0], FLOAT32)
            x = x * index_axis(factors, 1, 0)
            x = x + index_axis(factors, 1, 1) if factors.shape[1] == 2 else x
        columns = weights[0].shape[isinstance(self.matmul, MatMul)]
        return apply(self.matmul, [cast(x, self.dtype), *weights], self.dtype, (x.shape[0], columns))

    def reference(self, *arrays: Array) -> Array:
        return evaluate([self.formula(*map(constant, arrays))])[0]
