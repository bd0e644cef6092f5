"""Activation functions, and dropout."""

import math

from vkinfer import ops
from vkinfer.core.dtypes import BOOL, FLOAT32, extremes, is_float
from vkinfer.core.errors import InputError
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.onnx.lowerings.operands import check_choice, scalar
from vkinfer.ops import Value
from vkinfer.ops.checks import check_broadcasts, check_shape
from vkinfer.ops.long_integers import scaled_sum
from vkinfer.ops.pointwise import tanh_of_softplus


@lowering("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@lowering("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@lowering("PRelu", since=7)
def parametric_relu(x: Value, slope: Value) -> Value:
    check_broadcasts(slope, "slope", x.shape)
    return ops.where(x < 0, x * slope, x)


@lowering("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@lowering("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    # Without the minimum, the unused side would overflow for a large x, and make its gradient NaN.
    return ops.where(x < 0, ops.elementwise("expm1", ops.minimum(x, 0)) * alpha, x)


@lowering("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return ops.cast(elu(ops.widen(x), alpha=alpha) * gamma, x.dtype)


@lowering("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    wide = ops.widen(x)
    return ops.cast(ops.where(wide < 0, ops.elementwise("expm1", ops.minimum(wide, 0) / alpha) * alpha, wide), x.dtype)


@lowering("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.cast(ops.clip(ops.widen(x) * alpha + beta, 0, 1), x.dtype)


@lowering("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@lowering("Softsign")
def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


@lowering("Softplus")
def softplus(x: Value) -> Value:
    return ops.cast(ops.softplus(ops.widen(x)), x.dtype)


@lowering("Mish")
def mish(x: Value) -> Value:
    wide = ops.widen(x)
    return ops.cast(wide * tanh_of_softplus(wide), x.dtype)


@lowering("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    wide = ops.widen(x)
    return ops.cast(wide * ops.sigmoid(wide if alpha == 1 else wide * alpha), x.dtype)


@lowering("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    check_choice("approximate", approximate, ("none", "tanh"))
    return ops.cast(ops.gelu(ops.widen(x), approximate=approximate == "tanh"), x.dtype)


@lowering("GeGLU")
def gelu_gate(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    check_shape(x, "B", gate.shape)
    return ops.cast(gelu(ops.widen(gate), approximate=approximate) * ops.widen(x), x.dtype)


@lowering("SwiGLU")
def swish_gate(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    check_shape(x, "B", gate.shape)
    return ops.cast(swish(ops.widen(gate), alpha=alpha) * ops.widen(x), x.dtype)


@lowering("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    if not is_float(x.dtype):
        return _shrink_integers(x, bias, lambd)
    wide = ops.widen(x)
    return ops.cast(ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0)), x.dtype)


def _shrink_integers(x: Value, bias: float, lambd: float) -> Value:
    least, greatest = extremes(x.dtype)
    always = ops.constant(True)
    below = always if -lambd > greatest else x < math.ceil(max(-lambd, least))
    above = always if lambd < least else x > math.floor(min(lambd, greatest))
    raised, lowered = (scaled_sum([(x, 1), (ops.constant(1), shift)]) for shift in (bias, -bias))
    return ops.where(below, raised, ops.where(above, lowered, 0))


@lowering("Dropout", since=7)
def dropout_with_typed_mask(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, x.dtype)


@lowering("Dropout", since=10)
def dropout_for_inference(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, ops.full(x.shape, True, BOOL)


@lowering("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Host | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training_mode is None or not training_mode.any():
        return dropout_for_inference(x)
    ratio = ops.constant(0.5, FLOAT32) if ratio is None else scalar(ratio, "ratio")
    if ratio.data is not None and not 0 <= float(ratio.data) < 1:
        raise InputError(f"ratio is {ratio.data}, but must be at least 0 and below 1")
    kept = ops.uniform(x.shape, seed) >= ops.cast(ratio, FLOAT32)
    wide = ops.widen(x)
    return ops.cast(ops.where(kept, wide / (1 - ops.cast(ratio, wide.dtype)), 0), x.dtype), kept
