"""Which tensors float16 precision stores as float16."""

import pytest

from tests.support.graphs import check, make_engine, plan_of, whole
from tests.support.plans import assert_within_limits
from vkinfer import ops
from vkinfer.compiler.codegen.sensitivity import sensitive_values
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.graph import apply, elementwise, placeholder
from vkinfer.core.primitive import Primitive
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Float32Fallback, Target

WEIGHTS = ops.constant(whole(64, 64))


def in_float16(function, half=True):
    """For each launch, whether its output and each of its inputs is stored as float16."""
    plan = plan_of(function, placeholder(FLOAT32, (64, 64)), target=Target(Traits(max_storage_buffers=9), half))
    return [[binding.storage.narrowed for binding in launch.bindings] for launch in plan.launches]


def outputs_in_float16(function):
    return [flags[0] for flags in in_float16(function)]


def layer(x):
    return ops.matmul(x, WEIGHTS) + 1


def test_float32_precision_stores_nothing_as_float16():
    assert in_float16(lambda x: layer(layer(x)), half=False) == [[False] * 3] * 2


def test_weights_and_activations_are_float16_but_inputs_and_outputs_are_not():
    assert in_float16(lambda x: layer(layer(x))) == [[True, False, True], [False, True, True]]


def test_what_lies_between_matmuls_is_float16_and_what_follows_the_last_is_not():
    assert outputs_in_float16(lambda x: layer(ops.softmax(ops.softmax(layer(x))))) == [True, True, True, False]
    assert outputs_in_float16(lambda x: ops.softmax(ops.softmax(layer(x)))) == [False, False, False]


def test_sums_and_the_squares_on_their_way_into_a_divisor_stay_float32():
    def energy(x):
        y = layer(x)
        return layer(y / ops.reduce("add", y * y, [0], keepdims=True))

    assert outputs_in_float16(energy) == [False, False, False]  # The square and the division are prologues.


@pytest.mark.parametrize(
    "use",
    [lambda x: elementwise("sin", x), ops.floor, lambda x: ops.cast(ops.cast(x, INT32), FLOAT32)],
    ids=["angle", "floor", "index"],
)
def test_coordinates_and_angles_stay_float32_back_to_the_matmul_that_makes_them(use):
    def function(x):
        y = layer(layer(x))
        return layer(y), layer(use(ops.softmax(y)))

    first, second, *_ = in_float16(function)
    assert (first, second) == ([True, False, True], [False, True, True])


def test_matmuls_that_shrink_with_the_input_stay_float32_before_a_logarithm():
    def function(x, bias):
        return layer(ops.log(abs(ops.matmul(ops.matmul(x, -WEIGHTS) + bias, WEIGHTS * 2))))

    assert in_float16(lambda x: function(x, 1e-9))[:2] == [[False] * 3] * 2
    assert in_float16(lambda x: function(x, 1))[:2] == [[True, False, True], [True, True, True]]


def test_a_job_with_no_binding_to_spare_for_reports_stores_float32():
    traits, x = Traits(), placeholder(FLOAT32, (64, 64))
    plan = plan_of(lambda x: layer(layer(layer(x) + x)), x, target=Target(traits, half=True))
    assert_within_limits(plan, traits)
    assert [launch.bindings[0].storage.narrowed for launch in plan.launches] == [False, True, False]


def test_kernels_for_any_dtype_read_and_write_tensors_stored_as_float16(device):
    def mixed(x):
        y = ops.matmul(x, WEIGHTS)
        chosen = ops.where(ops.argsort(y) < 9, y, 1)
        return ops.matmul(chosen, WEIGHTS), ops.argsort(y), ops.cumulative("add", y, 1)

    check(make_engine(device, half=True), mixed, whole(64, 64, seed=1))


def test_what_may_be_tiny_stays_float32_before_a_primitive_that_the_rules_do_not_know():
    small = ops.matmul(placeholder(FLOAT32, (64, 64)), WEIGHTS)
    ordinary = small + 1
    for operand, expected in [(small, True), (ordinary, False)]:
        result = layer(apply(Primitive(), [operand], FLOAT32, operand.shape))
        assert (small in sensitive_values([result], Float32Fallback()).computed) == expected
