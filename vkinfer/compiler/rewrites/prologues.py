"""Lets a product with few rows do the norm or the gating before it, which saves a wave.

Each of its workgroups repeats that work. With few rows, that takes less time than a launch does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkinfer import ops
from vkinfer.compiler.codegen.task_builder import KernelChoices
from vkinfer.compiler.rewrites.matching import is_map, without_casts
from vkinfer.compiler.rewrites.rebuild import rewrite, runtime_values
from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, DType
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value, apply, walk
from vkinfer.core.symbolic import always_equal
from vkinfer.kernels.base.encoding import SMALL_INPUTS
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.gemv import CHOICE, TILES, suits_gemv
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.prologue_matmul import PrologueMatMul
from vkinfer.ops.reductions import Normalize
from vkinfer.ops.views import Reshape


class _Prologue(NamedTuple):
    x: Value
    norm: Normalize | None
    factors: Value | None


def with_prologues(roots: Sequence[Value], order: Sequence[Value], target: Target, like: KernelChoices) -> list[Value]:
    """Rewrite the graph, if `order`, which may be that of an earlier form of it, has any product with few rows.

    A product stays as it is if it will borrow tiles from the plan that this one is `like`.
    """
    if not any(_is_thin(value, target) for value in order):
        return list(roots)
    products: set[Value] = set()
    max_operands = min(target.traits.max_storage_buffers - 1, SMALL_INPUTS + 1)

    def rule(value: Value, _: Value) -> Value | None:
        if not _is_thin(value, target) or like.get((value.origin, CHOICE, 1)) == TILES:
            return None
        assert isinstance(value.op, (MatMul, PackedMatMul))
        x, *weights = value.inputs
        found = _normalised(x) or _gated(x, products)
        if found is not None:
            rows = ops.reshape(found.x, (-1, x.shape[-1]))
            operands = [rows, *([] if found.factors is None else [found.factors]), *weights]
            op = PrologueMatMul(value.op, found.norm, found.factors is not None, value.dtype)
            if len(operands) <= max_operands:
                product = apply(op, operands, value.dtype, (rows.shape[0], value.shape[-1]))
                products.add(product)
                value = ops.reshape(product, value.shape)
        products.add(value)
        return value

    return rewrite(roots, runtime_values(roots), rule)


def _is_thin(value: Value, target: Target) -> bool:
    if not (isinstance(value.op, (MatMul, PackedMatMul)) and value.dtype in SINGLE_OR_LESS):
        return False
    x, weights = value.inputs[:2]
    return weights.rank == 2 and suits_gemv(x.size // x.shape[-1], x.shape[-1], value.shape[-1], value.dtype, target)


def _same_rows(value: Value, rounding_to: DType = FLOAT32) -> Value:
    """Look through reshapes that keep the rows, and through the casts that `without_casts` does.

    The kernel may keep an operand more exactly than the product's dtype does, but must not skip any other rounding.
    """
    while True:
        value = without_casts(value, rounding_to)
        if value.is_constant or not isinstance(value.op, Reshape):
            return value
        source = value.inputs[0]
        if not (source.rank and always_equal(source.shape[-1], value.shape[-1])):
            return value
        value = source


def _with_vector(value: Value, function: str, dtype: DType) -> tuple[Value, Value | None]:
    """Match a sum or a product with a constant that is the same for all rows."""
    if is_map(value, function):
        for x, vector in (value.inputs, value.inputs[::-1]):
            if vector.is_constant and vector.shape[-1:] == x.shape[-1:] == (vector.size,):
                return _same_rows(x, dtype), ops.reshape(ops.cast(vector, FLOAT32), (1, 1, -1))
    return value, None


def _normalised(x: Value) -> _Prologue | None:
    scaled, shift = _with_vector(_same_rows(x, x.dtype), "add", x.dtype)
    normal, scale = _with_vector(scaled, "multiply", x.dtype)
    if not isinstance(normal.op, Normalize) or normal.is_constant:
        return None
    if shift is not None:
        scale = ops.concat([ops.full(shift.shape, 1, FLOAT32) if scale is None else scale, shift], 1)
    return _Prologue(_same_rows(normal.inputs[0]), normal.op, scale)


def _gated(x: Value, products: set[Value]) -> _Prologue | None:
    """Match a gate times its values. Their two products then have an epilogue each, and share a wave."""
    x = _same_rows(x, x.dtype)
    if not is_map(x, "multiply") or any(factor.shape != x.shape for factor in x.inputs):
        return None

    def is_source(value: Value) -> bool:
        return value.is_constant or not isinstance(value.op, (Map, Reshape))

    gate, values = ({v for v in walk([f], is_source) if is_source(v) and not v.is_constant} for f in x.inputs)
    if gate == values or not (len(gate) == len(values) == 1 and gate | values <= products):
        return None
    a, b = (_same_rows(factor) for factor in x.inputs)
    return _Prologue(a, None, ops.reshape(b, (-1, 1, x.shape[-1])))
