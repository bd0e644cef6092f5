"""The attention formula, its operands and its tilings, for tests of the attention kernels."""

import numpy as np

from tests.support.graphs import normal
from vkinfer import ops
from vkinfer.kernels.attention import flash_tiling

TOLERANCES = {False: 2e-5, True: 1e-2}
"""Keyed by whether the kernel computes in float16."""


def attend(q, k, v, *masks):
    scores = ops.matmul(q, ops.move_axis(k, -1, -2)) * q.shape[-1] ** -0.5
    return ops.matmul(ops.softmax(sum(masks, scores)), v)


def operands(queries, keys, head_dim=32, value_dim=32, dtype=np.float32):
    shapes = [(queries, head_dim), (keys, head_dim), (keys, value_dim)]
    return [normal(2, 3, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def hiding(hidden):
    """The additive mask that hides the keys where `hidden` is true."""
    return np.where(hidden, -np.inf, 0).astype(np.float32)


def one_of_each_shader(traits):
    """One tiling for each flash attention shader that the device can run."""
    tilings = [
        tiling
        for coopmat in {False, bool(traits.matrix_shape)}
        for tiling in flash_tiling.fitting_tilings(32, 32, coopmat, traits)
    ]
    return {tiling.shader: tiling for tiling in tilings}.values()
