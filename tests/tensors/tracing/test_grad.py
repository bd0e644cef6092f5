"""Gradients of functions of tensors."""

import numpy as np
import pytest

import vkinfer
from tests.support.graphs import assert_close, normal

pytestmark = pytest.mark.device


def test_the_gradient_has_the_structure_of_the_first_argument():
    def loss(weights, x, scale):
        return ((x @ weights["w"] + weights["b"][0]) ** 2).sum() * scale

    x, w, b = normal(5, 3), normal(3, 2), normal(2)
    weights = {"w": vkinfer.tensor(w), "b": [b, vkinfer.ones(4)]}
    value, slopes = vkinfer.grad(loss, with_value=True)(weights, x, scale=0.5)
    y = x @ w + b
    assert value.item() == pytest.approx((y**2).sum() / 2, rel=1e-5)
    assert_close(slopes["w"].numpy(), x.T @ y, 1e-5)
    assert_close(slopes["b"][0].numpy(), y.sum(0), 1e-5)
    assert slopes["b"][1].tolist() == [0] * 4


def test_gradients_pass_through_indexing_and_writes():
    def function(x):
        y = x * x
        y[::2] = 0
        return y.sum() + x[[0, 0, 3]].sum()

    assert vkinfer.grad(function)(np.float32([1, 2, 3, 4])).tolist() == [2, 4, 0, 9]


def test_gradients_nest_and_keep_their_arguments_apart():
    def cube(x):
        return (x * x * x).sum()

    x = vkinfer.tensor(np.float32([1, 2]))
    assert vkinfer.grad(lambda x: vkinfer.grad(cube)(x).sum())(x).tolist() == [6, 12]
    # Within a trace, both arguments are one value, and then a constant.
    product = vkinfer.grad(lambda a, b: (a * b).sum())
    assert vkinfer.jit(lambda x: product(x.T, x.T))(x).tolist() == [1, 2]
    assert vkinfer.jit(lambda x: product(vkinfer.ones(2), x))(x).tolist() == [1, 2]


def test_a_jitted_step_trains_in_place():
    @vkinfer.jit
    def step(w, x, y):
        w -= 0.3 * vkinfer.grad(lambda w: ((x @ w - y) ** 2).mean())(w)

    x, w = normal(32, 3), vkinfer.zeros(3)
    for _ in range(60):
        step(w, x, x @ np.float32([1, -2, 3]))
    np.testing.assert_allclose(w, [1, -2, 3], atol=1e-3)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x, np.float32([1, 2]), "one element"),
        (lambda x: (x * 0.5).sum(), np.int32([1, 2]), "only floats have gradients"),
        (lambda x: (x.sum(), x), np.float32([1, 2]), "returns a tensor, not a tuple"),
        (lambda x: x, 2.0, "must hold a tensor or an array"),
        (None, 0, "grad takes a function"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with pytest.raises(vkinfer.Error, match=message):
        vkinfer.grad(function)(argument)
