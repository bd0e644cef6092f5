"""Non-maximum suppression (NMS) of overlapping boxes."""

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
    first and is padded with -1. The result, [batches, classes, limit], is padded in the same way.
    """

    limit: int

    def reference(self, *arrays: Array) -> Array:
        boxes, candidates = arrays
        result = np.full((*candidates.shape[:2], self.limit), -1)
        for batch, class_index in np.ndindex(candidates.shape[:2]):
            low, high, threshold = boxes[batch, :, :2], boxes[batch, :, 2:4], boxes[batch, :, 4]
            areas = (high - low).prod(-1)
            remaining = candidates[batch, class_index][candidates[batch, class_index] >= 0]
            for rank in range(self.limit):
                if not remaining.size:
                    break
                best, remaining = remaining[0], remaining[1:]
                result[batch, class_index, rank] = best
                sides = np.minimum(high[best], high[remaining]) - np.maximum(low[best], low[remaining])
                intersection = np.maximum(sides, 0).prod(-1)
                remaining = remaining[
                    ~(
                        (intersection > 0)
                        & (intersection / (areas[best] + areas[remaining] - intersection) > threshold[best])
                    )
                ]
        return result


def non_max_suppression(low: Value, high: Value, candidates: Value, threshold: Value, limit: int) -> Value:
    """Apply `NMS` to boxes with corners [batches, boxes, 2] and a scalar threshold."""
    # The threshold is stored with the boxes because a kernel may bind only four buffers.
    boxes = concat([low, high, broadcast_to(threshold, (*low.shape[:2], 1))], 2)
    return apply(NMS(limit), [boxes, candidates], INT32, (*candidates.shape[:2], limit))
