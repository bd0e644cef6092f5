"""Chooses the next token from logits, on the device."""

import math
from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.ops import Value

NO_TOKEN = -1
"""The token that is returned if the logits contain a NaN, or their maximum is infinite."""


class Sampling(NamedTuple):
    """How tokens are drawn at random."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None


class Method(NamedTuple):
    """The static part of the sampling settings, which decides the kernels. The rest are inputs at run time."""

    top_k: int | None
    nucleus: bool


def greedy(logits: Value) -> Value:
    """Return the int32 index of the first maximum of logits with the shape [vocabulary]."""
    best = ops.reduce("maximum", logits, [0])
    return _checked(_first(ops.equal(logits, best)), best)


def sample(logits: Value, method: Method, numbers: Value) -> Value:
    """Return a random int32 token. `numbers` holds the temperature, top-p and a draw from [0, 1), as float32.

    Top-k keeps the k likeliest tokens. Top-p then keeps the fewest of those that hold that share of their probability.
    """
    temperature, top_p, draw = (ops.index_axis(numbers, 0, index) for index in range(3))
    logits, order = ops.cast(logits, FLOAT32), None
    best = ops.reduce("maximum", logits, [0])
    count = min(method.top_k or logits.size, logits.size)
    if method.nucleus or count < logits.size:
        order = ops.argsort(logits, descending=True, count=count)
        logits = ops.take(logits, order)
    weights = ops.exp((logits - best) / temperature)
    # A parallel prefix sum rounds differently at each index, so it could rise at a token of zero weight. Such tokens
    # are excluded.
    sums = ops.where(weights > 0, ops.cumulative("add", weights, 0), -1)
    total = ops.reduce("maximum", sums, [0])
    if method.nucleus:
        total = ops.reduce("minimum", ops.where(sums >= total * top_p, sums, math.inf), [0])
    index = _first(sums >= total * draw)
    return _checked(index if order is None else ops.take(order, index), best)


def _first(found: Value) -> Value:
    return ops.reduce("minimum", ops.where(found, ops.positions(found.shape, 0), found.size - 1), [0])


def _checked(token: Value, best: Value) -> Value:
    return ops.where(abs(best) < math.inf, token, ops.constant(NO_TOKEN, INT32))
