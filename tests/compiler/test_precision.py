"""Which tensors float16 precision stores as float16."""

import numpy as np

from tests.support.graphs import check, make_engine, plan_of, traced, whole
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.task import Target

WEIGHTS = ops.constant(whole(32, 32))


def narrowed(function, half=True):
    """For each launch, whether its output and each of its inputs is narrowed."""
    plan = plan_of(function, placeholder(FLOAT32, (32, 32)), target=Target(Traits(max_storage_buffers=8), half))
    return [[binding.storage.narrowed for binding in launch.bindings] for launch in plan.launches]


def two_products(x):
    return ops.matmul(ops.matmul(x, WEIGHTS), WEIGHTS)


def test_float32_precision_narrows_nothing():
    assert narrowed(two_products, half=False) == [[False] * 3] * 2


def test_weights_and_activations_narrow_but_inputs_and_outputs_do_not():
    assert narrowed(two_products) == [[True, False, True], [False, True, True]]


def test_what_follows_a_product_narrows_and_what_follows_an_input_does_not():
    assert [flags[0] for flags in narrowed(lambda x: ops.softmax(ops.softmax(ops.matmul(x, x))))] == [True, True, False]
    assert [flags[0] for flags in narrowed(lambda x: ops.softmax(ops.softmax(x)))] == [False, False]


def test_sums_and_the_squares_on_their_way_into_them_stay_float32():
    def energy(x):
        y = ops.matmul(x, WEIGHTS)
        return y / ops.reduce("add", y * y, [0], keepdims=True)

    assert [flags[0] for flags in narrowed(energy)] == [True, False, False, False]


def test_values_past_float16_saturate(device):
    huge = ops.constant(np.diag(np.full(32, -3e38, np.float32)))
    identity = ops.constant(np.eye(32, dtype=np.float32))
    run = traced(make_engine(device, half=True), lambda x: ops.matmul(ops.matmul(x, huge), identity))
    assert (run(np.full((32, 32), 2, np.float32))[0] == -65504).all()


def test_kernels_for_any_dtype_read_and_write_narrowed_tensors(device):
    def mixed(x):
        y = ops.matmul(x, WEIGHTS)
        return ops.matmul(ops.floor(y * 0.5), WEIGHTS), ops.argsort(y), ops.cumulative("add", y, 1)

    check(make_engine(device, half=True), mixed, whole(32, 32, seed=1))
