"""Sizes that vary compute what ints would, in every call that their family accepts."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import measures, placeholder
from vkinfer.core.shapes import ceil_div
from vkinfer.core.sizes import Family, NotGeneralError, divides, hint, least, most, same

LOW, HIGH = 2, 40
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div]
DECISIONS = [min, max, operator.eq, operator.ne, operator.lt, operator.le, lambda a, b: a or b, lambda a, _: abs(a)]
LEAVES = st.sampled_from(["m", "n", "m", "n"]) | st.integers(-9, 33)
EXPRESSIONS = st.recursive(
    LEAVES, lambda inner: st.tuples(st.sampled_from(ARITHMETIC * 3 + DECISIONS), inner, inner), max_leaves=8
)
POINTS = st.tuples(st.integers(LOW, HIGH), st.integers(LOW, HIGH))


def compute(expression, m, n):
    if isinstance(expression, tuple):
        function, a, b = expression
        return function(compute(a, m, n), compute(b, m, n))
    return {"m": m, "n": n}.get(expression, expression)


@settings(max_examples=600)
@given(EXPRESSIONS, POINTS, st.lists(POINTS, min_size=8, max_size=8))
def test_an_accepted_call_gets_what_ints_give(expression, traced, others):
    family = Family()
    variables = [family.variable(value, LOW, HIGH) for value in traced]
    try:
        expected = compute(expression, *traced)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            compute(expression, *variables)
        return
    size = compute(expression, *variables)
    evaluate = family.evaluator([size])
    assert hint(size) == expected
    assert evaluate(*traced) == [expected]
    for point in others:
        if (found := evaluate(*point)) is not None:
            assert found == [compute(expression, *point)]
            assert least(size) <= found[0] <= most(size)


def test_the_arithmetic_of_shapes_needs_no_conditions():
    family = Family()
    n = family.variable(7, 2, 100)
    assert same(12 * (n + 1) * 64 // (n + 1), 768)
    assert same(ceil_div(384 * n, 4), 96 * n)
    assert divides(4, 384 * n + 8)
    assert not divides(4, 2 * n)
    assert 1 < n < n + 1
    assert family.evaluator([n])(100) == [100]
    assert not family.conditions


def test_a_comparison_limits_the_calls_that_are_served():
    family = Family()
    n = family.variable(7, 2, 100)
    assert n + 1 <= 50
    assert n % 2
    assert [family.evaluator([])(value) is not None for value in (1, 3, 4, 49, 51)] == [False, True, False, True, False]


@pytest.mark.parametrize("use", [int, float, range, np.zeros, lambda n: np.array([n], np.int64), lambda n: [0] * n])
def test_no_plain_number_can_be_had(use):
    with pytest.raises((NotGeneralError, TypeError)):
        use(Family().variable(7, 2, 100))


@pytest.mark.parametrize("other", [7.0, np.array([7, 7])])
def test_comparing_with_what_is_no_integer_is_not_silently_false(other):
    with pytest.raises(TypeError):
        operator.eq(Family().variable(7, 2, 100), other)


def test_shape_arithmetic_folds_on_the_host():
    n = Family().variable(7, 2, 100)
    shape = measures([3, n], (2,))
    result = ops.where(ops.equal(shape, -1), 1, shape * 2 + 1)
    assert all(map(same, result.numpy(), [7, 2 * n + 1]))
    assert ops.index_axis(shape, 0, 0).data == 3


def test_what_depends_on_a_size_is_no_constant():
    n = Family().variable(7, 2, 100)
    table = ops.constant(np.arange(200.0))
    assert not ops.full([n], 1, FLOAT32).is_constant
    assert not ops.slice_axis(table, 0, n, n + 1).is_constant


@given(st.integers(0, 6), *[st.none() | st.integers(-8, 8)] * 2, st.sampled_from([-3, -1, 1, 2]))
def test_slices_follow_python(length, start, stop, step):
    array = np.arange(length)
    assert ops.slice_axis(ops.constant(array), 0, start, stop, step).numpy().tolist() == array[start:stop:step].tolist()
    assert ops.slice_axis(placeholder(FLOAT32, [length]), 0, start, stop, step).shape == array[start:stop:step].shape
