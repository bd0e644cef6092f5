"""Resize and Upsample, one axis at a time. Unless the region is an input, the tables of taps are constants."""

import math
from dataclasses import dataclass

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float, is_integer
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import check_size, normalize_axes
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.ops import Value
from vkinfer.ops.integer_blends import blend_integers
from vkinfer.ops.interpolation import Taps, cubic_weight, linear_weight

_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized. `region` holds the start and the end of a crop, as fractions of the axis."""

    index: int
    source: int
    target: int
    scale: float
    region: tuple[Value, Value] | None


@dataclass(frozen=True)
class _Filter:
    mode: str
    antialias: bool
    cubic_coefficient: float
    exclude_outside: bool


def _lengths(source: list[int], scales: Host | None, sizes: Host | None, policy: str) -> tuple[list[int], list[float]]:
    """Return the new length and the scale of each axis."""
    given = [numbers for numbers in (scales, sizes) if numbers is not None and numbers.size]
    if len(given) != 1 or given[0].shape != (len(source),):
        raise ShapeError(
            f"exactly one of scales and sizes must be given, with one number for each of {len(source)} axes"
        )
    if given[0] is scales:
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ShapeError(f"scales {scales.tolist()} must be positive and finite")
        # The product is rounded to float32, so that 10 * 0.7 is 7.
        check_size([int(old * scale) for old, scale in zip(source, scales.tolist(), strict=True)])
        return [int(length) for length in np.array(source, FLOAT32) * scales.astype(FLOAT32)], scales.tolist()
    target = [int(size) for size in given[0]]
    if any(new < 0 or (old == 0 and new) for old, new in zip(source, target, strict=True)):
        raise ShapeError(f"cannot resize axes of sizes {source} to {target}")
    ratios = [new / old if old else 1.0 for old, new in zip(source, target, strict=True)]
    if policy == "stretch":
        return target, ratios
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f'keep_aspect_ratio_policy "{policy}" is unknown')
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [math.floor(ratio * old + 0.5) for old in source], [ratio] * len(source)


def _coordinates(axis: _Axis, transformation: str, dtype: DType) -> Value:
    """Return the input coordinate of each output element along the axis."""
    position, last = ops.positions((axis.target,), 0, dtype), axis.source - 1
    if axis.region is not None:
        start, end = (ops.cast(bound, dtype) for bound in axis.region)
        if axis.target == 1:
            return position + (start + end) * (0.5 * last)
        return start * last + position * (end - start) * last / (axis.target - 1)
    if transformation in ("pytorch_half_pixel", "align_corners") and axis.target == 1:
        return position
    match transformation:
        case "half_pixel" | "pytorch_half_pixel":
            return (position + 0.5) / axis.scale - 0.5
        case "half_pixel_symmetric":
            return (position + 0.5) / axis.scale + (axis.source - axis.target / axis.scale - 1) / 2
        case "align_corners":
            return position * last / (axis.target - 1)
        case "asymmetric":
            return position / axis.scale
        case "tf_half_pixel_for_nn":
            return (position + 0.5) / axis.scale
    raise ModelError(f'coordinate_transformation_mode "{transformation}" is unknown')


def _nearest(axis: _Axis, coordinates: Value, rounding: str) -> Value:
    match rounding:
        case "round_prefer_floor":
            rounded = ops.elementwise("ceil", coordinates - 0.5)
        case "round_prefer_ceil":
            rounded = ops.floor(coordinates + 0.5)
        case "floor" | "ceil":
            rounded = ops.elementwise(rounding, coordinates)
        case "by_scale":  # before opset 11
            rounded = ops.elementwise("ceil" if axis.scale < 1 else "floor", coordinates)
        case _:
            raise ModelError(f'nearest_mode "{rounding}" is unknown')
    return ops.cast(ops.clip(rounded, 0, axis.source - 1), INT32)


def _pick(x: Value, picks: dict[int, Value]) -> Value:
    """Gather along several axes. Axes whose indices only repeat each element are done together, by one broadcast."""
    repeats = [1] * x.rank
    for axis, indices in picks.items():
        factor = indices.size // x.shape[axis]
        repeating = indices.is_constant and indices.size == factor * x.shape[axis]
        if repeating and np.array_equal(indices.numpy(), np.arange(x.shape[axis]).repeat(factor)):
            repeats[axis] = factor
        else:
            x = ops.take(x, indices, axis)
    pairs = list(zip(x.shape, repeats, strict=True))
    x = ops.unsqueeze(x, range(1, 2 * x.rank, 2))
    x = ops.broadcast_to(x, [size for pair in pairs for size in pair])
    return ops.reshape(x, [size * factor for size, factor in pairs])


def _taps(axis: _Axis, coordinates: Value, kind: _Filter) -> Taps:
    shrink = min(axis.scale, 1) if kind.antialias else 1
    reach = math.ceil((2 if kind.mode == "cubic" else 1) / shrink)
    check_size([axis.target, 2 * reach])
    coordinates = ops.unsqueeze(coordinates, [1])
    taps = ops.floor(coordinates) + (ops.positions([2 * reach], 0, coordinates.dtype) + (1 - reach))
    distances = (taps - coordinates) * shrink
    weights = cubic_weight(distances, kind.cubic_coefficient) if kind.mode == "cubic" else linear_weight(distances)
    inside = ops.clip(taps, 0, axis.source - 1)
    if kind.exclude_outside:
        weights = ops.where(ops.equal(inside, taps), weights, 0)
    elif kind.antialias and kind.mode == "cubic":
        # Taps beyond an edge all read the edge pixel, and their weights are merged into one. The weights differ in
        # sign, so applying them separately to an infinite pixel would give NaN.
        for edge in (0, axis.source - 1):
            merged = ops.equal(inside, edge)
            total = ops.reduce("add", ops.where(merged, weights, 0), [1], keepdims=True)
            nearest = ops.clip(
                ops.constant(edge, taps.dtype), ops.slice_axis(taps, 1, 0, 1), ops.slice_axis(taps, 1, -1, None)
            )
            weights = ops.where(merged, ops.where(ops.equal(taps, nearest), total, 0), weights)
    if kind.exclude_outside or kind.antialias:
        weights = weights / ops.reduce("add", weights, [1], keepdims=True)
    return Taps(ops.where(ops.equal(weights, 0), -1, ops.cast(inside, INT32)), weights)


def _interpolate(x: Value, taps: dict[int, Taps], kind: _Filter) -> Value:
    if not is_float(x.dtype):
        # onnxruntime truncates the results of the plain linear filter, and rounds the others.
        return blend_integers(x, taps, truncate=kind.mode == "linear" and not kind.antialias)
    for axis, along in taps.items():
        x = ops.weighted_gather(x, along.indices, along.weights, axis)
    return x


def _regions(roi: Value | None, count: int) -> list[tuple[Value, Value] | None]:
    if roi is None or roi.shape != (2 * count,):
        raise ShapeError(f"{_CROP} needs a roi of {2 * count} numbers")
    return [(ops.index_axis(roi, 0, axis), ops.index_axis(roi, 0, count + axis)) for axis in range(count)]


def _is_unchanged(axis: _Axis) -> bool:
    if axis.region is None:
        return axis.source == axis.target and axis.scale == 1
    known = [float(bound.numpy()) for bound in axis.region if bound.is_constant]
    return axis.source == axis.target and known == [0, 1]


@lowering("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Host | None = None,
    sizes: Host | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if mode not in ("nearest", "linear", "cubic"):
        raise ModelError(f'mode "{mode}" is not nearest, linear or cubic')
    if mode != "nearest" and not (is_float(x.dtype) or is_integer(x.dtype)):
        raise ShapeError(f"elements of dtype {x.dtype} cannot be interpolated")
    chosen = normalize_axes(axes or range(x.rank), x.rank)
    source = [x.shape[axis] for axis in chosen]
    target, ratios = _lengths(source, scales, sizes, keep_aspect_ratio_policy)
    regions = _regions(roi, len(chosen)) if coordinate_transformation_mode == _CROP else [None] * len(chosen)
    all_axes = [_Axis(*fields) for fields in zip(chosen, source, target, ratios, regions, strict=True)]
    shape = [dict(zip(chosen, target, strict=True)).get(axis, size) for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return ops.constant(np.empty(shape, x.dtype))
    check_size(shape)
    # Shrinking first keeps intermediate results small.
    changed = sorted((axis for axis in all_axes if not _is_unchanged(axis)), key=lambda axis: axis.target / axis.source)
    if not changed:
        return x

    # Convolutions keep channels last in memory. Working in that order saves a transposition on either side.
    order = [0, *range(2, x.rank), 1] if x.rank > 2 and shape[1] == x.shape[1] else list(range(x.rank))
    result = ops.transpose(x, order)
    real = FLOAT64 if x.dtype == FLOAT64 and mode != "nearest" else FLOAT32
    coordinates = {axis: _coordinates(axis, coordinate_transformation_mode, real) for axis in changed}
    if mode == "nearest":
        result = _pick(
            result, {order.index(axis.index): _nearest(axis, coordinates[axis], nearest_mode) for axis in changed}
        )
    else:
        kind = _Filter(mode, bool(antialias), cubic_coeff_a, bool(exclude_outside))
        taps = {order.index(axis.index): _taps(axis, coordinates[axis], kind) for axis in changed}
        result = _interpolate(result, taps, kind)
    result = ops.transpose(result, [order.index(axis) for axis in range(x.rank)])
    for axis in changed:
        if axis.region is not None:
            coordinate = ops.unsqueeze(coordinates[axis], range(1, x.rank - axis.index))
            fill = ops.cast(ops.constant(extrapolation_value, FLOAT32), x.dtype)
            result = ops.where((coordinate < 0) | (coordinate > axis.source - 1), fill, result)
    return result


@lowering("Resize", since=10)
@lowering("Upsample", since=9)
def resize_by_scales(x: Value, scales: Host, *, mode: str = "nearest") -> Value:
    mode = "linear" if mode == "bilinear" else mode
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="by_scale")


@lowering("Upsample", since=7)
def upsample(x: Value, *, scales: list[float], mode: str = "nearest") -> Value:
    return resize_by_scales(x, np.array(scales, FLOAT32), mode=mode)
