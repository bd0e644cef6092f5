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


def _padded(q, k, v, starts, lengths, **options):
    return ops.attend(q, k, v, offset=starts, lengths=lengths, zero_empty_rows=True, **options)


def option_cases(queries, keys, head_dim=32):
    """Return functions that use the options of `ops.attend` between them, each with its arrays, by name.

    The keys must outnumber the queries. Those that a sequence does not hold are NaN, and so are their values.
    """
    q, (k, v) = normal(2, 4, queries, head_dim), (normal(2, 2, keys, head_dim, seed=seed) for seed in (1, 2))
    past, sinks, mask = keys - queries, np.float32([3, -np.inf, 0, 9]), normal(4, queries, keys)
    short = max(queries - 1, 1)

    def without(*rows):
        unused = np.zeros((2, 1, keys, 1), bool)
        for sequence, start, stop in rows:
            unused[sequence, :, start:stop] = True
        return [q, *(np.where(unused, np.float32(np.nan), x) for x in (k, v))]

    return {
        "causal": (lambda *x: ops.attend(*x, causal=True, offset=past), [q, k, v]),
        "window and mask": (lambda *x: ops.attend(*x, window=(19, 3), offset=past // 2), [q, k, v, mask]),
        "cap and sinks": (lambda *x: ops.attend(*x[:3], softcap=1.5, sinks=x[3]), [q, k, v, sinks]),
        "lengths": (
            lambda *x: _padded(*x, causal=True),
            [*without((0, short, None), (1, keys - 3, None)), np.int32([-1, past - 3]), np.int32([short, keys - 3])],
        ),
        "a gap and all the rest": (
            lambda *x: _padded(*x[:5], mask=x[5], sinks=x[6], causal=True, window=(40, 0), softcap=2, new_keys_at=past),
            [
                *without((0, past // 3, past), (0, past + short, None)),
                np.int32([past // 3, past]),
                np.int32([past // 3 + short, keys]),
                mask,
                sinks,
            ],
        ),
    }


def one_of_each_shader(traits):
    """One tiling for each flash attention shader that the device can run. Those for wide heads pad narrow ones."""
    tilings = [
        tiling
        for coopmat in {False, bool(traits.matrix_shape)}
        for head_dim in (512, 32)
        for tiling in flash_tiling.fitting_tilings(head_dim, head_dim, coopmat, traits)
    ]
    return {tiling.shader: tiling for tiling in tilings}.values()
