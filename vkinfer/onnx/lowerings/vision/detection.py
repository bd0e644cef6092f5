"""The operators of object detectors: pooling over regions, and non-maximum suppression."""

from dataclasses import dataclass

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, INT64
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import check_size
from vkinfer.onnx.ir.registry import Host, NodeInfo, lowering
from vkinfer.onnx.lowerings.operands import scalar
from vkinfer.ops import Value
from vkinfer.ops.interpolation import Taps, cross_taps, linear_weight, sample, taps_within


def _read_max_count(counts: Value, limit: int) -> int:
    """Read back the greatest count, up to `limit`, rounded up to a power of two so that similar inputs share a plan."""
    greatest = ops.reduce("maximum", ops.where(counts > 1, counts, 1))
    powers = ops.constant([1 << bit for bit in range(limit.bit_length())], greatest.dtype)
    return min(1 << int(ops.reduce("add", ops.cast(powers < greatest, INT32)).numpy()), limit)


def _pool_regions(x: Value, images: Value, rows: Taps, columns: Taps, *, average: bool) -> Value:
    """Blend each bin by the taps of its row and its column, which have shape [regions, bins, taps]."""
    axes = [
        Taps(ops.unsqueeze(taps.indices, [other]), ops.unsqueeze(taps.weights, [other]))
        for taps, other in ((rows, 2), (columns, 1))
    ]
    images = ops.maximum(ops.check_indices(images, x.shape[0], wraps=False, name="batch index"), 0)
    taps = cross_taps(ops.reshape(images, (-1, 1, 1)), axes, x.shape[2:])
    return ops.move_axis(sample(x, taps, "add" if average else "maximum"), -1, 1)


@dataclass(frozen=True)
class _Bins:
    """RoiAlign's bins along one axis. The values have shape [regions, 1, 1, 1], and `samples` bounds `counts`."""

    number: int
    length: int
    start: Value
    step: Value
    counts: Value
    samples: int
    adaptive: bool


def _aligned_taps(bins: _Bins, *, average: bool) -> Taps:
    dtype, last = bins.start.dtype, bins.length - 1
    shape = (bins.start.shape[0], bins.number, bins.samples, 2)
    origin, spacing = bins.start + ops.positions(shape, 1, dtype) * bins.step, bins.step / bins.counts
    number = ops.positions(shape, 2, dtype)
    if bins.adaptive and bins.samples > 2 * bins.length:
        # Adaptive samples are over half a pixel apart. Once those far before the image are skipped, a
        # number proportional to the image's size is enough.
        skipped = ops.maximum(ops.floor((-1 - origin) / spacing) - 2, 0)
        number = number + ops.where(bins.counts > bins.samples, skipped, 0)
    coordinate = origin + (number + 0.5) * spacing
    inside, exists = ops.clip(coordinate, 0, last), number < bins.counts
    # Adaptive samples are also at most a pixel apart, so they share pixels. An average needs each pixel only once.
    merged = average and bins.adaptive
    if merged:
        pixels = ops.floor(ops.slice_axis(inside, 2, 0, 1)) + ops.positions((min(bins.samples, last) + 1,), 0, dtype)
    else:
        pixels = ops.floor(inside) + ops.positions(shape, 3, dtype)
    weights = ops.where(exists & (coordinate >= -1) & (coordinate <= bins.length), linear_weight(pixels - inside), 0)
    if average:
        weights = (ops.reduce("add", weights, [2], keepdims=True) if merged else weights) / bins.counts
    else:
        weights = ops.where(exists, weights, -1)  # -1 distinguishes a missing sample from one of weight zero
    taps = taps_within(ops.where(weights > 0, ops.minimum(pixels, last), -1), weights, bins.length)
    return Taps(*(ops.reshape(part, (*shape[:2], -1)) for part in (taps.indices, taps.weights)))


def _count_zero_terms(pooled: Value, rows: Taps, columns: Taps) -> Value:
    """RoiAlign's maximum is over weighted pixels, so a tap of weight zero contributes a zero."""
    in_rows, in_columns = (ops.reduce("maximum", ops.equal(taps.weights, 0), [2]) for taps in (rows, columns))
    return ops.where(ops.unsqueeze(in_rows, [1, 3]) | ops.unsqueeze(in_columns, [1, 2]), ops.relu(pooled), pooled)


def _zero_empty_bins(pooled: Value, rows: Taps, columns: Taps) -> Value:
    has_rows, has_columns = (ops.reduce("maximum", taps.indices, [2]) >= 0 for taps in (rows, columns))
    return ops.where(ops.unsqueeze(has_rows, [1, 3]) & ops.unsqueeze(has_columns, [1, 2]), pooled, 0)


@lowering("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: NodeInfo,
) -> Value:
    transformation = coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "output_half_pixel")
    if mode not in ("avg", "max") or transformation not in ("half_pixel", "output_half_pixel"):
        raise ModelError(f'mode "{mode}" or coordinate_transformation_mode "{transformation}" is unknown')
    if x.rank != 4 or batch_indices.rank != 1 or rois.shape != (batch_indices.size, 4):
        raise ShapeError(
            f"input {list(x.shape)}, rois {list(rois.shape)} and batch_indices {list(batch_indices.shape)} "
            "are not [batch, channels, height, width], [regions, 4] and [regions]"
        )
    if min(output_height, output_width) < 1:
        raise ModelError(f"the output's height and width must be positive, not {output_height} and {output_width}")
    if rois.size == 0 or x.size == 0:
        return ops.full((rois.shape[0], x.shape[1], output_height, output_width), 0, x.dtype)
    check_size([rois.shape[0], x.shape[1], output_height, output_width])
    shifted, average = transformation == "half_pixel", mode == "avg"
    corners = ops.widen(rois) * spatial_scale - (0.5 if shifted else 0)
    starts, ends = ops.split(ops.unsqueeze(corners, [2, 3]), [2, 2], 1)  # x, then y
    extents = ends - starts if shifted else ops.maximum(ends - starts, 1)
    numbers = ops.constant([[[output_width]], [[output_height]]], extents.dtype)
    steps, adaptive = extents / numbers, sampling_ratio <= 0
    if adaptive:
        counts = ops.elementwise("ceil", steps)
        samples = _read_max_count(counts, 2 * max(x.shape[2:]) + 8)
    else:
        counts, samples = ops.full(steps.shape, sampling_ratio, steps.dtype), sampling_ratio
    axes = []
    for column, number, length in ((1, output_height, x.shape[2]), (0, output_width, x.shape[3])):
        start, step, count = (ops.slice_axis(both, 1, column, column + 1) for both in (starts, steps, counts))
        axes.append(_aligned_taps(_Bins(number, length, start, step, count, samples, adaptive), average=average))
    pooled = _pool_regions(x, batch_indices, *axes, average=average)
    return pooled if average else _zero_empty_bins(_count_zero_terms(pooled, *axes), *axes)


def _covering_taps(first: Value, last: Value, bins: int, length: int) -> Taps:
    """Return every pixel that each bin touches along one axis, for int32 bounds of shape [regions, 1, 1]."""
    extent, number = ops.maximum(last - first + 1, 1), ops.positions((1, bins, 1), 1)
    start = ops.clip(first + number * extent / bins, 0, length)
    stop = ops.clip(first + ((number + 1) * extent + (bins - 1)) / bins, 0, length)
    pixels = start + ops.positions((_read_max_count(stop - start, length),), 0)
    return Taps(ops.where(pixels < stop, pixels, -1), ops.full((1, 1, 1), 1, FLOAT32))


@lowering("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Value:
    if x.rank != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ShapeError(
            f"input {list(x.shape)}, rois {list(rois.shape)} and pooled_shape {pooled_shape} "
            "are not [batch, channels, height, width], [regions, 5] and two positive sizes"
        )
    if rois.size == 0 or x.size == 0:
        return ops.full((rois.shape[0], x.shape[1], *pooled_shape), 0, x.dtype)
    check_size([rois.shape[0], x.shape[1], *pooled_shape])
    rois = ops.widen(rois)
    corners = ops.slice_axis(rois, 1, 1, None) * spatial_scale
    corners = ops.cast(corners + ops.elementwise("sign", corners) * 0.5, INT32)  # halves round away from zero
    left, top, right, bottom = ops.split(ops.unsqueeze(corners, [2]), [1] * 4, 1)
    rows = _covering_taps(top, bottom, pooled_shape[0], x.shape[2])
    columns = _covering_taps(left, right, pooled_shape[1], x.shape[3])
    images = ops.cast(ops.index_axis(rois, 1, 0), INT32)
    return _zero_empty_bins(_pool_regions(x, images, rows, columns, average=False), rows, columns)


@lowering("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Host | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            f"boxes {list(boxes.shape)} and scores {list(scores.shape)} "
            "are not [batch, boxes, 4] and [batch, classes, boxes]"
        )
    _, classes, count = scores.shape
    max_boxes = max_output_boxes_per_class
    limit = 0 if max_boxes is None or max_boxes.size == 0 else min(int(max_boxes.flat[0]), count)
    if limit <= 0 or scores.size == 0:
        return ops.full((0, 3), 0, INT64)
    first, second = ops.split(ops.cast(boxes, FLOAT32), [2, 2], 2)
    if center_point_box:
        low, high = first - second * 0.5, first + second * 0.5
    else:
        low, high = ops.minimum(first, second), ops.maximum(first, second)
    scores = ops.cast(scores, FLOAT32)
    if score_threshold is None:
        candidates = ops.argsort(scores, descending=True)
    else:
        eligible = scores > ops.cast(scalar(score_threshold, "score_threshold"), FLOAT32)
        order = ops.argsort(ops.where(eligible, scores, float("-inf")), descending=True)
        eligible_count = ops.reduce("add", ops.cast(eligible, INT32), [2], keepdims=True)
        candidates = ops.where(ops.positions(order.shape, 2) < eligible_count, order, -1)
    threshold = (
        ops.constant(0, FLOAT32) if iou_threshold is None else ops.cast(scalar(iou_threshold, "iou_threshold"), FLOAT32)
    )
    chosen = ops.reshape(ops.non_max_suppression(low, high, candidates, threshold, limit), (-1,))
    slots = ops.true_positions(chosen >= 0, keep=[chosen])
    return ops.cast(ops.stack([slots / (limit * classes), slots / limit % classes, ops.take(chosen, slots)], 1), INT64)
