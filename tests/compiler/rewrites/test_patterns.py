"""The rewrites of attention, norms and projections: when they apply, and that they keep the result."""

import numpy as np
import pytest

from tests.support.graphs import assert_close, make_engine, normal, plan_of, reference, traced, whole
from tests.support.plans import names
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target
from vkinfer.ops.attention.dot_product import attend, merge_heads, split_heads

ROOMY = Target(Traits(max_storage_buffers=16, max_shared_bytes=1 << 15))
LOWEST = float(np.finfo(np.float32).min)
Q, K, V = normal(2, 4, 19, 16), normal(2, 4, 27, 16), normal(2, 4, 27, 16, seed=1)
MASK = normal(2, 1, 1, 27)
CAUSAL = np.arange(27) <= np.arange(19)[:, None]
EMPTY_ROWS = np.where(CAUSAL & (np.arange(19)[:, None] % 5 > 0), 0, -np.inf).astype(np.float32)
WHOLE = [whole(*Q.shape), whole(*K.shape)]
X = normal(2, 13, 32) + 0.5


def scores(q, k):
    return ops.matmul(q, ops.move_axis(k, -1, -2))


def mix(logits, v):
    return ops.matmul(ops.softmax(logits), v)


def by_head(x, *factors):
    return x * ops.constant(np.float32(factors)[:, None, None])


def rounded(x):
    return ops.cast(ops.cast(x, FLOAT16), FLOAT32)


def flat_batches(q, k, v, mask):
    q, k, v = (ops.reshape(x, (8, *x.shape[2:])) for x in (q, k, v))
    return mix(ops.reshape(ops.reshape(scores(q, k) / 4, (2, 4, 19, 27)) + mask, (8, 19, 27)), v)


def written_out(q, k, v, axis=-1):
    logits = scores(q, k) / 4
    powers = ops.exp(logits - ops.reduce("maximum", logits, [axis], keepdims=True))
    return ops.matmul(powers / ops.reduce("add", powers, [axis], keepdims=True), v)


def weights_are_returned(q, k, v):
    weights = ops.softmax(scores(q, k) / 4)
    return ops.matmul(weights, v), weights


def operator(q, k, v, *mask):
    return merge_heads(attend(q, k, v, *mask, zero_empty_rows=True))


def mean(x, axis=-1):
    return ops.reduce("add", x, [axis], keepdims=True) / x.shape[axis]


def layer_norm(x, axis=-1):
    deviation = x - mean(x, axis)
    return deviation / ops.sqrt(mean(deviation * deviation, axis) + 1e-2)


def project(x, widths=(32, 32, 32), biased=(0, 1, 2)):
    matmuls = [ops.matmul(x, ops.constant(normal(32, width, seed=i) / 6)) for i, width in enumerate(widths)]
    return [p + ops.constant(normal(p.shape[-1], seed=i)) if i in biased else p for i, p in enumerate(matmuls)]


def projection_read_twice(x):
    a, b, c = project(x, biased=())
    return a + ops.constant(normal(32)), a * 2, b, c


def block(x):
    return operator(*(split_heads(part, 2, "x") for part in project(layer_norm(x))))


# Each case: a function, its arrays, and a kind of kernel with the number of times that it is launched.
CASES = {
    "divided scores": (lambda q, k, v, m: mix(scores(q, k) / 4 + m, v), [Q, K, V, MASK], "attention", 1),
    "scaled operands": (lambda q, k, v: mix(scores(q * 0.5, k * 0.5), v), [Q, K, V], "attention", 1),
    "scaled heads": (
        lambda q, k, v: mix(by_head(scores(q, k), 0.1, -2, 1, 0.5), v),
        [Q, K, V],
        "attention",
        1,
    ),
    "a head of scale zero": (lambda q, k, v: mix(by_head(scores(q, k), 1, 0, 1, 1), v), [Q, K, V], "attention", 0),
    "selected and added masks": (
        lambda q, k, v, c, m: mix(m + ops.where(c, scores(q, k) / 4, LOWEST), v),
        [Q, K, V, CAUSAL, MASK],
        "attention",
        1,
    ),
    "filled mask": (
        lambda q, k, v, c: mix(ops.where(c, -np.inf, scores(q, k) / 4), v),
        [Q, K, V, ~CAUSAL],
        "attention",
        1,
    ),
    "a fill that absorbs nothing": (
        lambda q, k, v, c: mix(ops.where(c, scores(q, k) / 4, -1), v),
        [Q, K, V, CAUSAL],
        "attention",
        1,
    ),
    "two selections that hide whole rows": (
        lambda q, k, v, c, d: mix(ops.where(d, ops.where(c, scores(q, k) / 4, LOWEST), LOWEST), v),
        [Q, K, V, CAUSAL, np.arange(27) > 5],
        "attention",
        1,
    ),
    "selections with different fills": (
        lambda q, k, v, c, d: mix(ops.where(d, -2, ops.where(c, scores(q, k) / 4, -1)), v),
        [Q, K, V, CAUSAL, MASK > 0],
        "attention",
        1,
    ),
    "a selection after a sum": (
        lambda q, k, v, c, m: mix(ops.where(c, scores(q, k) / 4 + m, m * 2), v),
        [Q, K, V, CAUSAL, MASK],
        "attention",
        1,
    ),
    "a soft cap": (
        lambda q, k, v, m: mix(ops.tanh(scores(q * 0.5, k) / 2 / 1.5) * 1.5 + m, v),
        [Q, K, V, MASK],
        "attention",
        1,
    ),
    "a written-out softmax": (written_out, [Q, K, V], "attention", 1),
    "a softmax along the queries": (lambda *x: written_out(*x, axis=-2), [Q, K, V], "attention", 0),
    "rounded scores": (lambda q, k, v: mix(rounded(scores(q, k)), v), [*WHOLE, V], "attention", 0),
    "rounded weights": (
        lambda q, k, v: ops.matmul(rounded(ops.softmax(scores(q, k) * 64)), v),
        [*WHOLE, V],
        "attention",
        0,
    ),
    "rows of minus infinity": (lambda q, k, v, m: mix(scores(q, k) / 4 + m, v), [Q, K, V, EMPTY_ROWS], "attention", 1),
    "flat batches": (flat_batches, [Q, K, V, MASK], "attention", 1),
    "weights returned": (weights_are_returned, [Q, K, V], "attention", 1),
    "guarded rows": (operator, [Q, K, V, EMPTY_ROWS], "attention", 1),
    "grouped heads": (operator, [Q, K[:, :2], V[:, :2], MASK], "attention", 1),
    "one key head": (operator, [Q, K[:, :1], V[:, :1]], "attention", 1),
    "layer norm": (layer_norm, [X], "layer_norm", 1),
    "layer norm of ragged channels": (lambda x: layer_norm(x, 1), [X], "layer_norm", 1),
    "rms norm": (lambda x: x * (1 / ops.sqrt(mean(x * x) + 1e-2)), [X], "rms_norm", 1),
    "a sum is no mean": (lambda x: x / ops.sqrt(mean(x * x) * 32 + 1e-2), [X], "rms_norm", 0),
    "centred along another axis": (
        lambda x: (d := x - mean(x, 1)) / ops.sqrt(mean(d * d) + 1e-2),
        [X],
        "layer_norm",
        0,
    ),
    "projections": (project, [X], "matmul", 1),
    "unequal projections, some biased": (lambda x: project(x, (32, 8, 16), (1,)), [X], "matmul", 1),
    "a projection read twice": (projection_read_twice, [X], "matmul", 1),
    "a pair of projections": (lambda x: project(x, (32, 32)), [X], "matmul", 2),
    "a whole block": (block, [X], "attention", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_recognised(case):
    function, arrays, kind, count = CASES[case]
    assert names(plan_of(function, *arrays, target=ROOMY)).count(kind) == count


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_results_equal_the_unfused_ones(device, case, precision):
    function, arrays, _, _ = CASES[case]
    half = precision == "float16"
    fused = traced(make_engine(device, half=half), function)(*arrays)
    unfused = traced(make_engine(device, fuse=False), function)(*arrays)
    for actual, plain, expected in zip(fused, unfused, reference(function, *arrays), strict=True):
        assert_close(plain, expected, 3e-5)
        assert_close(actual, plain, 1e-2 if half else 3e-5)


@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_factors_that_keep_the_scores_in_range_stay_on_their_operands(device, factor):
    def scaled(q, k, v):
        return mix(scores(q * factor, k * factor), v)

    arrays = [Q / np.float32(factor), K / np.float32(factor), V]
    assert_close(traced(make_engine(device), scaled)(*arrays)[0], reference(scaled, *arrays)[0], 1e-4)


FLOAT16_CASES = {"plain": [Q, K, V], "guarded": [Q, K, V, EMPTY_ROWS], "grouped": [Q, K[:, :2], V[:, :2], MASK]}


@pytest.mark.parametrize("case", FLOAT16_CASES)
def test_widened_float16_operands_are_read_where_they_lie(case):
    plan = plan_of(operator, *(x.astype(FLOAT16) for x in FLOAT16_CASES[case]), target=Target(ROOMY.traits, half=True))
    (launch,) = (launch for launch in plan.launches if launch.cost.name.startswith("attention"))
    assert all(binding.storage in plan.inputs.values() for binding in launch.bindings[1:4])


@pytest.mark.parametrize("queries", [1, 19])
def test_float16_scores_with_widened_values_are_attention(device, queries):
    def exported(q, k, v):
        k, v = (ops.reshape(ops.broadcast_to(ops.unsqueeze(x, [2]), (2, 2, 2, 27, 16)), K.shape) for x in (k, v))
        return mix(ops.cast(scores(q, k), FLOAT32) + ops.constant(MASK), ops.cast(v, FLOAT32))

    arrays = [x.astype(FLOAT16) for x in (Q[:, :, :queries], K[:, :2], V[:, :2])]
    plan = plan_of(exported, *arrays, target=ROOMY)
    (launch,) = (launch for launch in plan.launches if launch.cost.name.startswith("attention"))
    assert queries > 1 or all(binding.storage in plan.inputs.values() for binding in launch.bindings[2:4])
    assert_close(traced(make_engine(device), exported)(*arrays)[0], reference(exported, *arrays)[0], 1e-2)


def test_a_float32_result_of_float16_operands_keeps_its_precision(device):
    arrays = [x.astype(FLOAT16) for x in (Q, K, V)]

    def widened(q, k, v):
        return attend(*map(ops.widen, (q, k, v)))

    (result,) = traced(make_engine(device), widened)(*arrays)
    assert result.dtype == FLOAT32
    assert_close(result, reference(widened, *arrays)[0], 3e-5)


@pytest.mark.parametrize("case", FLOAT16_CASES)
def test_float16_operands_give_the_right_result(device, case):
    arrays = [x.astype(FLOAT16) for x in FLOAT16_CASES[case]]
    assert_close(traced(make_engine(device, half=True), operator)(*arrays)[0], reference(operator, *arrays)[0], 1e-2)
