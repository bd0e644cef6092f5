"""Tensors past one binding's range are split. A limit of a few kilobytes stands in for 128 MiB."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.graphs import assert_close, check, make_engine, normal, plan_of, trace, whole
from tests.support.plans import assert_no_hazards, assert_within_limits, constant_storages
from tests.support.symbolic import SymbolicPlan
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, INT64, UINT32
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import digest, evaluate, placeholder, walk
from vkinfer.core.symbolic import NotSymbolicError, ShapeEnv
from vkinfer.core.tracing import ORIGIN
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.registry import PARTITION_RULES
from vkinfer.kernels.base.task import Target
from vkinfer.ops.exact_division import divide_exactly
from vkinfer.ops.grid_sampling import GridSample
from vkinfer.ops.quantized import integer_conv, integer_matmul, quantize_dynamically
from vkinfer.ops.regions import RoiAlign, roi_align

LIMIT = 4096
SAMPLE = GridSample("linear", "zeros", align_corners=True)
TINY = Traits(max_binding_bytes=LIMIT, max_storage_buffers=8)
PADDED = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
UNEVEN = ops.Window((3, 2), (2, 3), (2, 1), (9, -1), (1, 4))
ZERO = ops.constant(np.int8(2))


def weights(*shape):
    return ops.constant(whole(*shape, seed=1))


def int8_weights(*shape):
    return ops.constant(whole(*shape, dtype=np.int8, seed=1))


def int8_matmul(a, b):
    return integer_matmul(a, ZERO, b, ZERO)


def indices(*shape, length, dtype=np.int64):
    """Reaches a little past both ends of the axis."""
    return whole(*shape, dtype=dtype, low=-length - 5, high=length + 5)


def attention(q, k, v, mask):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.125 + mask), v)


CASES = {
    "elementwise": (lambda x, row: ops.relu(x * row) + 1, whole(3, 50, 20), whole(20)),
    "bytes": (lambda x: (x + 1, x < 2), whole(10_001, dtype=np.uint8)),
    "widening cast": (lambda x: ops.cast(x, INT64), whole(3000, dtype=np.int8)),
    "transpose": (lambda x: ops.transpose(x, [1, 0]), whole(48, 56)),
    "flip": (lambda x: ops.flip(x, [0, 1]), whole(50, 51)),
    "fill": (lambda x: ops.pad(x, [(0, 3000)], 5), whole(4)),
    "concat": (lambda a, b: ops.concat([a, b * 2], 1), whole(40, 24), whole(40, 40)),
    "few elements far apart": (lambda x: ops.softmax(ops.slice_axis(x, 1, 0, 4)), normal(8, 400)),
    "take from weights": (lambda i: ops.take(weights(100, 32), i), indices(2, 5, length=100)),
    "take from an input": (ops.take, whole(300, 8), indices(2, 5, length=300)),
    "take from a vector": (ops.take, whole(1500, dtype=np.int64), indices(40, length=1500, dtype=np.int32)),
    "take many": (lambda x, i: ops.take(x, i, 1), whole(2, 9, 4), indices(700, length=9)),
    "matmul with many rows": (lambda a: ops.matmul(a, weights(16, 8)), whole(2, 100, 16)),
    "matmul with large weights": (lambda a: ops.matmul(a, weights(16, 200)) + 1, whole(3, 16)),
    "matmul with a large result": (ops.matmul, whole(2, 1, 40, 4), whole(2, 4, 40)),
    "matmul with a large K": (ops.matmul, whole(1, 2400), whole(2400, 2)),
    "matmul with padded weights": (lambda a: ops.matmul(a, weights(600, 1)), whole(1, 600)),
    "integer matmul": (ops.matmul, whole(40, 40, dtype=np.int32), whole(40, 40, dtype=np.int32, seed=1)),
    "attention": (attention, *(normal(2, rows, 8, seed=rows) for rows in (160, 16, 16)), normal(160, 16)),
    "conv by batch": (lambda x: ops.conv(x, weights(8, 8, 3, 3), PADDED), whole(5, 8, 6, 7)),
    "conv by rows": (lambda x: ops.conv(x, weights(8, 4, 3, 2), UNEVEN), whole(1, 4, 40, 22)),
    "conv by columns": (lambda x: ops.conv(x, weights(8, 8, 3, 3), PADDED), whole(1, 8, 2, 150)),
    "conv by filters": (lambda x: ops.conv(x, weights(32, 8, 3, 3), PADDED), whole(1, 8, 3, 3)),
    "conv by groups": (lambda x: ops.conv(x, weights(32, 8, 3, 3), PADDED, 4), whole(1, 32, 3, 3)),
    "conv by channels": (lambda x: ops.conv(x, weights(1, 128, 3, 3), PADDED), whole(1, 128, 2, 2)),
    "depthwise": (lambda x: ops.conv(x, weights(8, 1, 3, 3), PADDED, 8), whole(1, 8, 30, 10)),
    "integer matmul with many rows": (lambda a: int8_matmul(a, int8_weights(16, 8)), whole(200, 16, dtype=np.int8)),
    "integer matmul with large weights": (lambda a: int8_matmul(a, int8_weights(40, 200)), whole(3, 40, dtype=np.int8)),
    "integer matmul with a large K": (lambda a: int8_matmul(a, int8_weights(5000, 1)), whole(1, 5000, dtype=np.int8)),
    "integer conv of one image": (
        lambda x: integer_conv(x, ZERO, int8_weights(8, 4, 3, 3), ZERO, PADDED, 1),
        whole(1, 4, 20, 12, dtype=np.int8),
    ),
    "dynamic quantisation": (quantize_dynamically, whole(90, 100)),
    "pool": (lambda x: ops.pool("maximum", x, UNEVEN), whole(1, 4, 40, 22, low=-9, high=-1)),
    "sum of all": (lambda x: ops.reduce("add", x), whole(3, 1500)),
    "maximum of rows": (lambda x: ops.reduce("maximum", x, [1]), normal(100, 32)),
    "sum of halves": (lambda x: ops.reduce("add", x, [0]), whole(2, 2400, dtype=np.float16)),
    "softmax": (lambda x: ops.softmax(x, 0), normal(32, 100)),
    "norm": (lambda x: ops.normalize(x, 2, 1e-5), normal(2, 50, 32)),
    "running sum": (lambda x: ops.cumulative("add", x, 1), whole(2, 2500)),
    "sort of rows": (ops.argsort, normal(60, 32)),
    "scatter": (ops.scatter, whole(2500), indices(1500, length=2500, dtype=np.int32), whole(1500, seed=1)),
    "scatter that adds": (
        lambda x, targets, updates: ops.scatter(x, targets, updates, "add"),
        whole(300, 8),
        whole(200, dtype=np.int32, low=-1, high=300),
        whole(200, 8),
    ),
    "labelled scan": (
        lambda x, labels: ops.cumulative("add", x, 0, labels),
        whole(2500),
        np.sort(whole(2500, dtype=np.int32)),
    ),
    "GridSample of many points": (SAMPLE.of, whole(2, 3, 5, 5), whole(2, 30, 30, 2) / 4),
    "GridSample of a large image": (SAMPLE.of, whole(1, 2, 33, 65), whole(1, 3, 5, 2) / 4),
    "RoiAlign": (
        lambda x, corners, images: roi_align(RoiAlign(2, 2, 1, average=True), x, corners * 4, images),
        whole(2, 14, 14, 3),
        whole(150, 4, low=0),
        whole(150, low=0, high=1, dtype=np.int32),
    ),
    "exact division": (lambda x: divide_exactly(x, abs(x) + 1), whole(50, 50)),
    "weighted gather": (
        lambda x, taps, factors: ops.weighted_gather(x, taps, factors, 0),
        whole(2500),
        indices(700, 2, length=2500, dtype=np.int32),
        whole(700, 2),
    ),
}
ROUNDED = {"few elements far apart", "attention", "softmax", "norm"}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_no_binding_is_past_the_limit(name, half):
    unlimited = plan_of(*CASES[name], target=Target(Traits(max_storage_buffers=8)))
    assert max(stop - start for launch in unlimited.launches for _, start, stop in launch.bindings) > LIMIT
    plan = plan_of(*CASES[name], target=Target(TINY, half=half))
    assert_within_limits(plan, TINY)
    assert_no_hazards(plan)


@pytest.mark.parametrize("name", CASES)
def test_every_partition_keeps_the_value(name):
    function, *arrays = CASES[name]
    inputs, outputs = trace(function, *arrays)
    given = dict(zip(inputs, arrays, strict=True))
    for value in walk(outputs):
        for partition in PARTITION_RULES[type(value.op)](value.op, value) if type(value.op) in PARTITION_RULES else ():
            edges = sorted({0, 1, partition.length // 2, partition.length})
            rebuilt = partition.rebuild(list(pairwise(edges)))
            assert_close(*evaluate([rebuilt, value], given), tolerance=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_split_results_match_the_reference(device, name):
    check(make_engine(device, max_binding_bytes=LIMIT), *CASES[name], tolerance=1e-5 if name in ROUNDED else 0)


@pytest.mark.parametrize("name", ["matmul with large weights", "depthwise"])
def test_splitting_in_float16_precision(device, name):
    check(make_engine(device, half=True, max_binding_bytes=LIMIT), *CASES[name])


def test_a_tensor_of_exactly_the_limit_stays_whole():
    plan = plan_of(lambda x: ops.softmax(x) + 1, placeholder(FLOAT32, (1 << 15, 1 << 10)))
    assert [launch.bindings[0].stop for launch in plan.launches] == [Traits().max_binding_bytes]


def test_plans_for_all_lengths_share_the_parts_of_the_weights():
    table = ops.broadcast_to(ops.constant(np.arange(768, dtype=np.float32)), (50_257, 768)) + 1

    def language_model(ids):
        return ops.matmul(ops.take(table, ids), ops.transpose(table, [1, 0]))

    def parts(length):
        plan = plan_of(language_model, placeholder(INT64, (1, length)))
        assert_within_limits(plan, Traits())
        return {digest(storage.constant) for storage in constant_storages(plan)}

    assert len(parts(1)) == 2
    assert parts(1) == parts(77) == parts(2048)


@pytest.mark.parametrize(
    ("function", "operand"),
    [
        (ops.argsort, placeholder(UINT32, (40_000_000,))),
        (lambda x: ops.argsort(x, count=5), placeholder(INT32, (3, 40_000_000))),
    ],
)
def test_what_cannot_be_split_names_the_node_and_the_limit(function, operand):
    token = ORIGIN.set('TopK "best"')
    try:
        with pytest.raises(UnsupportedError, match=r'^TopK "best": ArgSort of .*40000000.*Range is 134217728'):
            plan_of(function, operand)
    finally:
        ORIGIN.reset(token)


def test_an_embedding_past_128_mib(device):
    rows = np.resize(whole(100_003), (50_257, 768))
    table = ops.constant(rows)

    def language_model(ids):
        embedded = ops.take(table, ids)
        return embedded, ops.matmul(embedded, ops.transpose(table, [1, 0]))

    check(make_engine(device, max_binding_bytes=1 << 27), language_model, np.array([0, 43_691, 50_256]))


def test_an_activation_past_128_mib(device):
    def sums(x):
        doubled = x * 2
        return doubled, ops.reduce("maximum", doubled, [0])

    check(make_engine(device, max_binding_bytes=1 << 27), sums, np.resize(normal(100_003), (33_001, 1024)))


def with_symbolic_rows(function, traced, columns):
    shape_env = ShapeEnv()
    rows = shape_env.variable(traced, 2, 5000, name="rows")
    shape_env.variable(7, 2, 5000, name="other")
    return shape_env, *trace(function, placeholder(FLOAT32, (rows, columns)))


SYMBOLIC = {
    "elementwise": lambda x: x + 1,
    "kernel": ops.softmax,
    "larger result": lambda x: ops.matmul(x, weights(8, 32)),
    "split weights": lambda x: ops.matmul(ops.matmul(x, weights(8, 64)), weights(64, 40)),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_a_range_that_passes_the_limit_is_narrowed(name):
    shape_env, inputs, outputs = with_symbolic_rows(SYMBOLIC[name], 5, 8)
    plan = SymbolicPlan(shape_env, inputs, outputs, Target(TINY))
    (_, most), other = shape_env.ranges
    assert (most > 5, other) == (True, (2, 5000))
    bindings = [binding for launch in plan.plan.launches for binding in launch.bindings]
    assert LIMIT // 2 < max(stop - start for _, start, stop in bindings) <= LIMIT
    assert (plan.accepts(most, 7), plan.accepts(most + 1, 7)) == (True, False)


@pytest.mark.parametrize("name", SYMBOLIC)
def test_a_traced_size_that_passes_the_limit_must_become_exact(name):
    shape_env, inputs, outputs = with_symbolic_rows(SYMBOLIC[name], 200, 8)
    with pytest.raises(NotSymbolicError, match="must be split to fit maxStorageBufferRange") as raised:
        SymbolicPlan(shape_env, inputs, outputs, Target(TINY))
    assert shape_env.names(raised.value.sizes) == ["rows"]
