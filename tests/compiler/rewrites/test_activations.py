"""Activations that join the kernel before them, and keep their results."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, traced, with_outliers
from tests.support.kernel_choices import LARGE
from tests.support.plans import names
from vkinfer import ops
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.lowerings.math.activations import celu, elu, leaky_relu, selu

MAGNITUDES = np.geomspace(1e-30, 80, 3000, dtype=np.float32)
POINTS = np.concatenate([MAGNITUDES, -MAGNITUDES, np.float32([0, np.inf, -np.inf, np.nan, 3e38, -3e38])])
ACTIVATIONS = {
    "elu": (elu, lambda x: np.where(x < 0, np.expm1(x), x)),
    "celu": (lambda x: celu(x, alpha=2), lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    "selu": (lambda x: selu(x, alpha=2, gamma=0.5), lambda x: np.where(x < 0, np.expm1(x), x / 2)),
    "mish's gate": (lambda x: ops.tanh(ops.softplus(x)), lambda x: np.tanh(np.logaddexp(x, 0))),
}


def launches(function, *arrays):
    return names(plan_of(function, *arrays, target=Target(LARGE)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_joins_the_matmul(name):
    assert launches(lambda x: ACTIVATIONS[name][0](ops.matmul(x, x) + 1), normal(32, 32)) == ["matmul"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_its_digits(device, name):
    function, exact = ACTIVATIONS[name]
    (actual,) = traced(make_engine(device), function)(POINTS)
    with np.errstate(all="ignore"):
        expected = exact(POINTS.astype(np.float64))
    # Vulkan allows exp(x) an error of 3 + 2|x| units in the last place.
    np.testing.assert_allclose(actual, expected, rtol=2e-5 if name == "mish's gate" else 2e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.elementwise("expm1", ops.minimum(x, 0) * -1),
        lambda x: ops.elementwise("expm1", ops.minimum(x, 30)),
        lambda x: ops.tanh(ops.where(x < 0, 0, x) + ops.elementwise("log1p", ops.exp(x))),
    ],
)
def test_similar_formulas_stay(device, function):
    assert launches(function, normal(64)) == ["map_wide"]
    check(make_engine(device), function, normal(64) * 9, tolerance=1e-5)


def conv(x, seed):
    window = ops.Window((3,), (1,), (1,), (1,), (1,))
    return ops.conv(x, ops.constant(normal(8, 8, 3, seed=seed) / 5), window) + ops.constant(normal(8, 1, seed=seed))


def blocks(x, slope=0.1, join=lambda x, y: x + y):
    x = conv(x, 0)
    for seed in (1, 2):
        x = join(x, conv(leaky_relu(x, alpha=slope), seed))
    return conv(x, 3)


def branches(x):
    x = conv(x, 0)
    return [conv(x + conv(leaky_relu(x, alpha=0.2), seed), 3) for seed in (1, 2)]


def returned(x):
    x = conv(x, 0)
    return x, conv(x + conv(leaky_relu(x, alpha=0.2), 1), 2)


def added_to_itself(x):
    x = conv(x, 0)
    return conv(x + x, 1) + conv(leaky_relu(x, alpha=0.2), 2)


def stored_activations(function):
    """Count the launches that compute only a leaky ReLU, which takes three ops."""
    plan = plan_of(function, normal(1, 8, 50), target=Target(LARGE))
    return sum(launch.cost.name == "map" and "STEP2" in launch.constants for launch in plan.launches)


@pytest.mark.parametrize(
    ("function", "stored"),
    [
        (blocks, 0),
        (branches, 0),
        (returned, 1),
        (added_to_itself, 1),
        (lambda x: blocks(x, slope=0), 2),
        (lambda x: blocks(x, slope=2), 2),
        (lambda x: blocks(x, join=ops.maximum), 2),
    ],
)
def test_a_residual_is_recovered_from_its_leaky_relu(device, function, stored):
    assert stored_activations(function) == stored
    check(make_engine(device), function, with_outliers(normal(1, 8, 50)), tolerance=1e-5)
    check(make_engine(device, half=True), function, normal(1, 8, 50), tolerance=1e-2)
