"""The experimental operators of opsets 1 to 9. ONNX has dropped them, and onnxruntime's schemas define them."""

import math
from collections.abc import Sequence

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.onnx.lowerings.layers.normalization import moments
from vkinfer.onnx.lowerings.math.activations import softplus
from vkinfer.onnx.lowerings.operands import integers, per_channel
from vkinfer.onnx.lowerings.structure.slicing import slice_by_inputs
from vkinfer.ops import Value
from vkinfer.ops.checks import check_min_rank, check_rank


@lowering("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return ops.cast(ops.widen(x) * alpha + beta, x.dtype)


@lowering("Scale")
def scale_by(x: Value, *, scale: float = 1.0) -> Value:
    return ops.cast(ops.widen(x) * scale, x.dtype)


@lowering("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.cast(ops.tanh(ops.widen(x) * beta) * alpha, x.dtype)


@lowering("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.cast(softplus(ops.widen(x) * beta) * alpha, x.dtype)


@lowering("ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float] = (), scale: float = 1.0) -> Value:
    check_rank(x, "input", 4)
    y = ops.widen(x) * scale
    return ops.cast(y + per_channel(ops.constant(bias, y.dtype), x, "bias") if bias else y, x.dtype)


@lowering("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    check_min_rank(x, "input", 2)
    mean, variance = moments(x, [axis for axis in range(x.rank) if across_channels or axis != 1])
    centred = ops.widen(x) - mean
    return ops.cast(centred / ops.sqrt(variance) if normalize_variance else centred, x.dtype)


@lowering("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale`, a height and a width, replaces right and bottom."""
    check_rank(x, "input", 4)
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError(f"border {list(border)} must have four numbers, and scale {list(scale)} two or none")
    left, top, right, bottom = border
    stops = (top + scale[0], left + scale[1]) if scale else (x.shape[2] - bottom, x.shape[3] - right)
    y = x
    for axis, start, stop in zip((2, 3), (top, left), stops, strict=True):
        if not 0 <= start <= stop <= x.shape[axis]:
            raise ShapeError(f"border {list(border)} and scale {list(scale)} do not fit an input of {list(x.shape)}")
        y = ops.slice_axis(y, axis, start, stop)
    return y


@lowering("DynamicSlice")
def dynamic_slice(data: Value, starts: Host, ends: Host, axes: Host | None = None) -> Value:
    return slice_by_inputs(data, starts, ends, axes)


@lowering("GivenTensorFill")
def given_tensor_fill(
    like: Value | None = None,
    *,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    values: Sequence[float] = (),
) -> Value:
    if like is not None and not shape:
        shape = [*(integers(like.numpy(), "shape") if input_as_shape else like.shape), *extra_shape]
    if len(values) != math.prod(shape):
        raise ShapeError(f"{len(values)} values do not fill shape {list(shape)}")
    return ops.reshape(ops.constant(values, FLOAT32), shape)
