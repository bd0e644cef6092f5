"""Greedy suppression of overlapping boxes."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import INT32, Array
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.ops.creation import concat
from vkinfer.ops.views import broadcast_to


@dataclass(frozen=True)
class NMS(Primitive):
    """Choose up to `limit` boxes from each list of candidates, skipping those that overlap one already chosen.

    The first operand, float32 [batches, boxes, 5], gives each box's low corner, its high corner, and the intersection
    over union above which it suppresses another. The second, int32 [batches, classes, boxes], lists candidates best
    first and is padded with -1. So is the result, [batches, classes, limit].
    """

    limit: int

    def reference(self, *arrays: Array) -> Array:
        boxes, candidates = arrays
        result = np.full((*candidates.shape[:2], self.limit), -1)
        for batch, kind in np.ndindex(candidates.shape[:2]):
            low, high, threshold = boxes[batch, :, :2], boxes[batch, :, 2:4], boxes[batch, :, 4]
            areas = (high - low).prod(-1)
            left = candidates[batch, kind][candidates[batch, kind] >= 0]
            for rank in range(self.limit):
                if not left.size:
                    break
                best, left = left[0], left[1:]
                result[batch, kind, rank] = best
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                shared = np.maximum(sides, 0).prod(-1)
                left = left[~((shared > 0) & (shared / (areas[best] + areas[left] - shared) > threshold[best]))]
        return result


def suppress(low: Value, high: Value, candidates: Value, threshold: Value, limit: int) -> Value:
    """Apply `NMS` to boxes with corners [batches, boxes, 2] and a scalar threshold."""
    # The threshold travels with the boxes because a kernel may have only four buffers.
    boxes = concat([low, high, broadcast_to(threshold, (*low.shape[:2], 1))], 2)
    return apply(NMS(limit), [boxes, candidates], INT32, (*candidates.shape[:2], limit))
