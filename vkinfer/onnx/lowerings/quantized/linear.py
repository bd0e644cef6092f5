"""Linear quantisation, and matmul and convolution of quantised tensors. Integer sums are exact."""

from collections.abc import Sequence

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, SINGLE_OR_LESS, UINT8, DType, extremes, is_float
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import ceil_div, normalize_axis
from vkinfer.onnx.ir.dtypes import from_onnx
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.onnx.lowerings.layers.convolution import sliding_window
from vkinfer.onnx.lowerings.math.casts import convert
from vkinfer.onnx.lowerings.operands import per_channel, scalar
from vkinfer.ops import Value
from vkinfer.ops.checks import check_broadcasts, check_min_rank, check_shape
from vkinfer.ops.quantized import QUANTIZED_DTYPES, integer_conv, integer_matmul, quantize_8bit, quantize_dynamically


def _broadcastable(parameter: Value, name: str, x: Value, axis: int, block_size: int = 0) -> Value:
    """Make a scale or a zero point broadcast against `x`, whether it is given per tensor, per axis or per block."""
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but must not be negative")
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    axis = normalize_axis(axis, x.rank)
    head, length, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not block_size:
        check_shape(parameter, name, [length])
        return ops.reshape(parameter, (length, *[1] * len(tail)))
    blocks = ceil_div(length, block_size)
    check_shape(parameter, name, (*head, blocks, *tail))
    return ops.slice_axis(ops.repeat(parameter, axis, block_size), axis, 0, length)


def _is_zero(zero_point: Value) -> bool:
    return zero_point.data is not None and not zero_point.data.astype(FLOAT32).any()


def quantize_to(x: Value, scale: Value | None, zero_point: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """Divide float32 `x` by the scale, if any, round half to even, add the zero point, and saturate to `dtype`."""
    if dtype in QUANTIZED_DTYPES:
        zero = ops.constant(0, dtype) if zero_point is None else zero_point
        return quantize_8bit(x, ops.constant(1, FLOAT32) if scale is None else scale, zero)
    unscaled = x if scale is None else x / scale
    if not is_float(dtype):
        unscaled = ops.elementwise("round", unscaled)
    if zero_point is not None and not _is_zero(zero_point):
        unscaled = unscaled + ops.cast(zero_point, FLOAT32)
    if is_float(dtype):
        return convert(unscaled, dtype, saturate=saturate)
    return ops.cast(ops.clip(unscaled, *extremes(dtype)), dtype)


def _zero_point(x: Value, given: Value | None) -> Value:
    if given is not None and given.dtype != x.dtype:
        raise ShapeError(f"the zero point has dtype {given.dtype}, but the tensor has {x.dtype}")
    return ops.constant(0, x.dtype) if given is None else given


def centered(x: Value, zero_point: Value | None, dtype: DType = FLOAT32) -> Value:
    """Subtract the zero point in `dtype`."""
    wide = ops.cast(x, dtype)
    if zero_point is None or _is_zero(_zero_point(x, zero_point)):
        return wide
    return wide - ops.cast(zero_point, dtype)


@lowering("QuantizeLinear")
@lowering("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = from_onnx(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    if zero_point is not None:
        if zero_point.dtype != dtype:
            raise ModelError(f"output_dtype is {dtype}, but the zero point has dtype {zero_point.dtype}")
        zero_point = _broadcastable(zero_point, "the zero point", x, axis, block_size)
    working = from_onnx(precision) if precision else scale.dtype if scale.dtype in SINGLE_OR_LESS else FLOAT32
    x, scale = ops.cast(x, working), _broadcastable(ops.cast(scale, working), "the scale", x, axis, block_size)
    if working == FLOAT32:
        return quantize_to(x, scale, zero_point, dtype, saturate)
    return quantize_to(ops.cast(x / scale, FLOAT32), None, zero_point, dtype, saturate)


@lowering("DequantizeLinear")
@lowering("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = from_onnx(output_dtype) if output_dtype else scale.dtype if scale.dtype in SINGLE_OR_LESS else FLOAT32
    if zero_point is not None:
        zero_point = _broadcastable(zero_point, "the zero point", x, axis, block_size)
    unscaled = ops.cast(centered(x, zero_point, INT32 if x.dtype == INT32 else FLOAT32), FLOAT32)
    return ops.cast(unscaled * _broadcastable(ops.cast(scale, FLOAT32), "the scale", x, axis, block_size), dtype)


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    return quantize_dynamically(ops.cast(x, FLOAT32))


def _per_row(parameter: Value, name: str, a: Value) -> Value:
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    parameter = ops.unsqueeze(parameter, [1]) if parameter.rank == 1 else parameter
    check_broadcasts(parameter, name, (*a.shape[:-1], 1))
    return parameter


def _per_column(parameter: Value, name: str, b: Value) -> Value:
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    check_broadcasts(parameter, name, (*b.shape[:-2], 1, *b.shape[-1:]))
    return parameter


@lowering("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    a_zero = _per_row(_zero_point(a, a_zero_point), "a_zero_point", a)
    b_zero = _per_column(_zero_point(b, b_zero_point), "b_zero_point", b)
    if is_float(a.dtype):
        return ops.matmul(centered(a, a_zero), centered(b, b_zero))
    return integer_matmul(a, a_zero, b, b_zero)


def matmul_scale(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """Return the float32 scale of the integer matmul of `a` and `b`, which is the product of their scales."""
    rows, columns = _per_row(a_scale, "a_scale", a), _per_column(b_scale, "b_scale", b)
    return ops.cast(rows, FLOAT32) * ops.cast(columns, FLOAT32)


def requantize(sums: Value, scale: Value, y_scale: Value, y_zero_point: Value) -> Value:
    """Convert the integer `sums`, whose scale is `scale`, to the output's scale and zero point."""
    ratio = scale / ops.cast(scalar(y_scale, "y_scale"), FLOAT32)
    return quantize_to(ops.cast(sums, FLOAT32) * ratio, None, scalar(y_zero_point, "y_zero_point"), y_zero_point.dtype)


@lowering("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if is_float(a.dtype) or is_float(b.dtype):
        a, a_zero_point, b, b_zero_point = (ops.cast(part, FLOAT32) for part in (a, a_zero_point, b, b_zero_point))
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantize(sums, matmul_scale(a, a_scale, b, b_scale), y_scale, y_zero_point)


@lowering("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    check_min_rank(w, "w", 3)
    x_zero = scalar(_zero_point(x, x_zero_point), "x_zero_point")
    w_zeros = _broadcastable(_zero_point(w, w_zero_point), "w_zero_point", w, 0)
    window = sliding_window(x, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    return integer_conv(x, x_zero, w, w_zeros, window, group)


@lowering("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sums = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = sums + per_channel(bias, sums, "bias")
    return requantize(
        sums, scalar(x_scale, "x_scale") * _broadcastable(w_scale, "w_scale", sums, 1), y_scale, y_zero_point
    )
