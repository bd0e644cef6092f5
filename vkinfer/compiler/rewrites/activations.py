"""Writes ELU and Mish in the functions that an epilogue has, so that they need no launch of their own."""

from vkinfer import ops
from vkinfer.compiler.rewrites.rebuild import is_same_formula
from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.matching import is_map, with_number, without_factor
from vkinfer.ops.pointwise import tanh_of_softplus


@pattern_rewrite("expm1")
def recognise_elu(value: Value, _: Target) -> Value | None:
    """Rewrite `expm1(x)` as `2t / (1 - t)` with `t = tanh(x / 2)`, which loses no digits if x is not positive."""
    (x,) = value.inputs
    unscaled, factor = without_factor(x)
    capped = with_number(unscaled, "minimum")
    if value.dtype not in SINGLE_OR_LESS or capped is None or not capped[1] <= 0 < factor:
        return None
    t = ops.tanh(ops.widen(x) * 0.5)
    return ops.cast((t + t) / (1 - t), value.dtype)


@pattern_rewrite("tanh")
def recognise_mish(value: Value, _: Target) -> Value | None:
    """Rewrite `tanh(softplus(x))`, which is how exporters write Mish's gate."""
    (total,) = value.inputs
    if not (value.dtype == FLOAT32 and is_map(total, "add") and is_map(total.inputs[0], "where")):
        return None
    x = total.inputs[0].inputs[2]
    return tanh_of_softplus(x) if is_same_formula(total, ops.softplus(x)) else None
