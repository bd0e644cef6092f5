"""Which launches a graph becomes."""

import pytest

from tests.support.graphs import plan_of
from tests.support.plans import assert_within_limits, names
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import placeholder
from vkinfer.core.tracing import ORIGIN
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import LARGE_STEPS, SMALL_STEPS
from vkinfer.kernels.base.task import Target

ROOMY = Target(Traits(max_storage_buffers=16))
SQUARE = placeholder(FLOAT32, (16, 16))


def launches(function, count=1, target=ROOMY):
    plan = plan_of(function, *[SQUARE] * count, target=target)
    assert_within_limits(plan, target.traits)
    return names(plan)


def test_a_chain_with_shared_ops_is_one_launch():
    assert launches(lambda x, y: ops.gelu(x * y + 1), 2) == ["map"]


def test_elementwise_ops_join_the_kernel_before_them_across_reshapes():
    assert launches(lambda x, y: ops.relu(ops.reshape(ops.matmul(x, y), (-1,)) + 1), 2) == ["matmul"]


def test_fusion_can_be_switched_off():
    unfused = Target(ROOMY.traits, fuse=False)
    assert launches(lambda x: ops.relu(ops.matmul(x, x) + 1), target=unfused)[:3] == ["matmul", "map", "map"]


def test_a_result_with_two_readers_is_computed_once():
    def forked(x):
        shared = ops.exp(x)
        return ops.softmax(shared), shared + 1

    assert sorted(launches(forked)) == ["map", "map", "softmax"]


def test_a_result_that_is_read_in_another_order_stays_in_memory():
    assert launches(lambda x: ops.exp(x) + ops.flip(ops.exp(x), [0])) == ["map", "map"]
    assert launches(lambda x: ops.reduce("add", x, [1], keepdims=True) + x) == ["reduce", "map"]


def test_repeated_work_is_merged_and_unused_work_dropped():
    def repeats(x):
        ops.softmax(x)
        return ops.matmul(x, x) * ops.matmul(x, x)

    assert launches(repeats) == ["matmul"]


def test_constants_take_no_launches():
    ones = ops.full((16, 32), 1, FLOAT32)
    assert launches(lambda x: ops.matmul(x, ops.softmax(ops.exp(ones)))) == ["matmul"]


def test_producers_write_into_a_concatenation():
    assert launches(lambda x: ops.concat([ops.matmul(x, x), ops.softmax(x)], 1) * 2) == ["matmul", "softmax", "map"]


def test_integer_ops_stay_out_of_an_epilogue():
    assert launches(lambda x: ops.cast(ops.matmul(x, x), INT32) + 1) == ["matmul", "map_wide"]


def test_a_long_chain_with_a_rare_function_is_one_launch():
    def snake(x, alpha, beta, shift):
        return x + ops.power(ops.elementwise("sin", x * alpha), 2) / beta + shift

    assert launches(snake, 4) == ["map_wide"]


def test_a_program_of_several_integer_ops_stays_short():
    def chain(steps):
        return lambda x: sum(range(1, steps), ops.cast(x, INT32))

    assert len(launches(chain(SMALL_STEPS - 1))) == 1
    assert len(launches(chain(SMALL_STEPS + 1))) == 2


def test_a_sum_takes_the_layout_of_the_kernel_that_it_can_join():
    def block(x):
        residual = ops.transpose(ops.softmax(x), (1, 0))
        return ops.softmax(residual + ops.matmul(residual, ops.full((16, 16), 1, FLOAT32)))

    assert launches(block) == ["softmax", "matmul", "softmax"]


def test_a_chain_of_convolutions_reorders_its_channels_only_at_the_ends():
    weights, window = ops.full((8, 8, 3, 3), 1, FLOAT32), ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))

    def layers(x):
        for _ in range(3):
            x = ops.relu(ops.conv(x, weights, window))
        return ops.pool("maximum", x, window)

    kinds = names(plan_of(layers, placeholder(FLOAT32, (1, 8, 9, 9)), target=ROOMY))
    assert kinds[1:5] == ["conv", "conv", "conv", "pool"]
    assert len(kinds) <= 6


@pytest.mark.parametrize(("target", "limit"), [(ROOMY, LARGE_STEPS), (Target(Traits()), SMALL_STEPS)])
def test_a_program_ends_at_the_shader_s_length(target, limit):
    def chain(steps):
        return lambda x: sum(range(1, steps + 1), x)

    assert len(launches(chain(limit), target=target)) == 1
    assert len(launches(chain(limit + 1), target=target)) == 2


@pytest.mark.parametrize(("target", "limit"), [(ROOMY, 7), (Target(Traits()), 3)])
def test_a_program_ends_at_the_device_s_bindings(target, limit):
    def total(first, *others):
        return sum(others, first)

    assert len(launches(total, limit, target)) == 1
    assert len(launches(total, limit + 1, target)) == 2


def test_too_many_elements_is_an_error_that_names_the_node():
    token = ORIGIN.set('Add "outer"')
    try:
        with pytest.raises(UnsupportedError, match=r'^Add "outer": \[65536, 65536\] is past the limit'):
            plan_of(lambda x: x + ops.reshape(x, (-1, 1)), placeholder(FLOAT32, (65536,)))
    finally:
        ORIGIN.reset(token)
