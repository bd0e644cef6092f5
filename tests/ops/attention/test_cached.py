"""Decoder steps that are built from `vkinfer.ops` alone, against attention over the whole sequence in NumPy."""

import numpy as np
import pytest

from tests.support.graphs import assert_close, normal, reference
from vkinfer import ops
from vkinfer.core.dtypes import INT32
from vkinfer.ops.attention.cached import StepPositions, attend_to_cache, update_full_cache, update_sliding_cache

TOKENS, WIDTH = 7, 8


def causal_attention(q, k, v, window):
    relative = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
    weights = np.exp(q @ k.swapaxes(2, 3) * WIDTH**-0.5) * ((relative <= 0) & (relative > -window))
    return (weights / weights.sum(3, keepdims=True) @ v).swapaxes(1, 2).reshape(1, TOKENS, -1)


@pytest.mark.parametrize(("kind", "capacity"), [("growing", 0), ("preallocated", 9), ("sliding", 4)])
def test_steps_over_a_kv_cache_equal_attention_over_the_whole_sequence(kind, capacity):
    window = 3 if kind == "sliding" else TOKENS

    def decode(q, k, v):
        past, outputs = [ops.full((1, 1, capacity, WIDTH), np.nan, q.dtype)] * 2, []
        for start, stop in ((0, 3), (3, 4), (4, 6), (6, 7)):
            query, *new = (ops.slice_axis(x, 2, start, stop) for x in (q, k, v))
            step = StepPositions.from_lengths(stop - start, ops.full((1, 1, 1, 1), stop, INT32))
            if kind == "sliding":
                cache = update_sliding_cache(*past, *new, step, window)
            else:
                cache = update_full_cache(*past, *new, step, max(capacity, stop))
            outputs.append(attend_to_cache(query, cache, step, window=window if kind == "sliding" else -1))
            past = cache.present
        return ops.concat(outputs, 1)

    operands = [normal(1, heads, TOKENS, WIDTH, seed=seed) for seed, heads in enumerate((2, 1, 1))]
    assert_close(*reference(decode, *operands), causal_attention(*operands, window), 1e-5)
