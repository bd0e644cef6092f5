"""The kernels that scan, sort, scatter, blend, suppress and draw, against their references."""

from dataclasses import replace

import numpy as np
import pytest

from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16, UINT32
from vkinfer.core.graph import apply
from vkinfer.ops.randomness import RandomBits
from vkinfer.runtime import Engine, TracedFunction


@pytest.fixture
def check(device):
    """Compare a function of values on the device with the reference: exactly, unless given a tolerance.

    Kernels get Vulkan's least limits, and a grid so narrow that modest sizes spill into its second axis.
    """
    engine = Engine(device)
    traits = replace(device.traits, max_groups=(37, 65535, 65535), max_invocations=128, max_storage_buffers=4)
    engine.target = replace(engine.target, traits=traits)

    def compare(function, *arrays, tolerance=0):
        (actual,), _ = TracedFunction(engine, lambda values, _: ([function(*values)], None))(arrays)
        expected = function(*map(ops.constant, arrays)).numpy()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
        return actual

    return compare


def integers(low, high, shape, dtype=np.int32):
    return np.random.default_rng(1).integers(low, high, shape).astype(dtype)


def floats(*shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2,), 0), ((3, 128), 1), ((3, 129, 5), 1), ((4097, 3), 0), ((1_000_003,), 0), ((9001, 2), 1)],
    ids=str,
)
def test_running_sum_at_every_depth(check, shape, axis):
    check(lambda x: ops.cumulative("add", x, axis), integers(-9, 9, shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.int8, np.uint16, np.int64], ids=str)
@pytest.mark.parametrize("function", ["add", "multiply", "minimum", "maximum"])
def test_scan_of_every_dtype_restarts_at_labels(check, function, dtype):
    labels = np.sort(np.concatenate([integers(0, 900, 3000), np.full(2500, 400, np.int32)]))
    x = integers(0, 2, (3, labels.size)) * 2 - 1 if function == "multiply" else integers(-99, 99, (3, labels.size))
    check(lambda x, labels: ops.cumulative(function, ops.transpose(x, (1, 0)), 0, labels), x.astype(dtype), labels)


def test_running_log_sum_exp_is_stable_and_keeps_special_values(check):
    x = floats(4, 300) * 200
    x[1, :140], x[2, [50, 200]], x[3, [9, 150]] = -np.inf, np.inf, (np.inf, np.nan)
    check(lambda x: ops.cumulative("logaddexp", x, 1), x, tolerance=1e-5)


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((2,), 2),
        ((700, 5), 3),
        ((3, 1024), 1024),
        ((3, 1025), 1025),
        ((2, 5001), 1),
        ((1, 50_257), 50),
        ((2, 20_001), 1500),
        ((70_007,), 70_007),
    ],
    ids=str,
)
def test_sort_is_stable_at_every_size(check, shape, count):
    keys = ~integers(0, 5000, shape, np.uint32)  # the greatest of them equal the padding
    check(lambda x: ops.argsort(x, count=count), keys)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bool, np.int8, np.int32, np.int64, np.uint64], ids=str)
def test_sort_orders_every_dtype(check, dtype):
    if np.dtype(dtype).kind == "f":
        x = np.concatenate([floats(1500), [0, -0.0, np.inf, np.nan, -np.inf, -np.nan, 1e-42, 0]]).astype(dtype)
    else:
        x = (integers(-3, 3, 1500, np.int64) * (2**33 - 1) + floats(1500).astype(np.int64)).astype(dtype)
    np.testing.assert_array_equal(check(ops.argsort, x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(("count", "length"), [(1, 1), (1000, 37), (5, 100_001), (90_000, 1000)])
def test_invert_finds_the_last_position_and_drops_out_of_range(check, count, length):
    targets = integers(-3, length + 3, count)
    targets[: count // 2 : 7] = 2**31 - 1
    check(lambda targets: ops.invert(targets, length), targets)


@pytest.mark.parametrize("function", [None, "add", "maximum"])
def test_scatter_with_many_collisions_agrees_with_a_loop(check, function):
    x, targets, updates = floats(50, 3).round(), integers(-2, 45, 20_000), floats(20_000, 3).round()
    expected = x.copy()
    for target, update in zip(targets[targets >= 0], updates[targets >= 0], strict=True):
        expected[target] = update if function is None else getattr(np, function)(expected[target], update)
    np.testing.assert_array_equal(check(lambda *values: ops.scatter(*values, function), x, targets, updates), expected)


def test_true_positions_of_a_long_mask(check):
    mask = floats(200_003) > 1
    np.testing.assert_array_equal(check(ops.true_positions, mask), np.flatnonzero(mask))


@pytest.mark.parametrize(
    ("shape", "axis", "taps"), [((3, 9, 8), 1, 2), ((3, 9, 5), 1, 4), ((7, 9), 1, 3), ((9, 4), 0, 2500)], ids=str
)
@pytest.mark.parametrize("function", ["add", "maximum"])
def test_blend_leaves_out_missing_taps(check, shape, axis, taps, function):
    def blend(table, indices, weights):
        return ops.relu(ops.blend(table, indices, weights, axis, function) + 1)

    check(blend, floats(*shape), integers(-2, 11, (11, taps)), floats(11, taps), tolerance=1e-4)


@pytest.mark.parametrize(("count", "limit", "spread"), [(1, 1, 1), (1024, 40, 9), (2300, 2300, 9), (2300, 1100, 99)])
def test_suppression_carries_across_blocks(check, count, limit, spread):
    low = floats(2, count, 2) * spread
    high = low + integers(0, 9, low.shape, np.float32)
    candidates = np.argsort(floats(2, 3, count)).astype(np.int32)
    candidates[0, 1, count // 2 :] = candidates[1, 2] = -1
    check(lambda *values: ops.suppress(*values, limit), low, high, candidates, np.array(0.3, np.float32))


@pytest.mark.parametrize("count", [1, 1001, 100_001])
def test_random_bits(check, count):
    check(lambda key: apply(RandomBits(count), [key], UINT32, (count,)), np.array([0xDEADBEEF, 7], UINT32))


def test_random_bits_are_threefry():
    # The published answer of Threefry-2x32-20 for a zero key and counter.
    assert RandomBits(2).reference(np.zeros(2, UINT32)).tolist() == [0x6B200159, 0x99BA4EFE]
