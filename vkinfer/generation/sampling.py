"""Chooses the next token from logits, on the device."""

import math
from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.ops import Value

NO_TOKEN = -1
"""Chosen where the logits hold a NaN, or their greatest is infinite."""


class Sampling(NamedTuple):
    """How tokens are drawn at random."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None


class Method(NamedTuple):
    """What decides the kernels of a random choice. Its numbers arrive at run time."""

    top_k: int | None
    nucleus: bool


def greedy(logits: Value) -> Value:
    """Return the int32 place of the first greatest of [vocabulary] logits."""
    best = ops.reduce("maximum", logits, [0])
    return _checked(_first(ops.equal(logits, best)), best)


def sample(logits: Value, method: Method, numbers: Value) -> Value:
    """Return an int32 token. `numbers` are float32: the temperature, top-p, and a draw from [0, 1).

    Top-k keeps the likeliest tokens, and top-p then the fewest of those that have that share of their probability.
    """
    temperature, top_p, draw = (ops.index_axis(numbers, 0, place) for place in range(3))
    logits, order = ops.cast(logits, FLOAT32), None
    best = ops.reduce("maximum", logits, [0])
    count = min(method.top_k or logits.size, logits.size)
    if method.nucleus or count < logits.size:
        order = ops.argsort(logits, descending=True, count=count)
        logits = ops.take(logits, order)
    weights = ops.exp((logits - best) / temperature)
    # A parallel sum rounds differently from place to place, so a token without weight might seem to add some.
    sums = ops.where(weights > 0, ops.cumulative("add", weights, 0), -1)
    total = ops.reduce("maximum", sums, [0])
    if method.nucleus:
        total = ops.reduce("minimum", ops.where(sums >= total * top_p, sums, math.inf), [0])
    place = _first(sums >= total * draw)
    return _checked(place if order is None else ops.take(order, place), best)


def _first(found: Value) -> Value:
    return ops.reduce("minimum", ops.where(found, ops.positions(found.shape, 0), found.size - 1), [0])


def _checked(token: Value, best: Value) -> Value:
    return ops.where(abs(best) < math.inf, token, ops.constant(NO_TOKEN, INT32))
