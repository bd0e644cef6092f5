import numpy as np
import pytest

from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from vkinfer.core.errors import Error, ShapeError
from vkinfer.core.graph import EAGER_ELEMENTS, constant, digest, evaluate, placeholder, walk, weight
from vkinfer.core.tracing import ORIGIN

LARGE = np.arange(2 * EAGER_ELEMENTS, dtype=np.float32)


def test_small_constants_fold_at_once_and_large_ones_are_lazy():
    small, large = constant([1, 2]) + 1, constant(LARGE) + 1
    assert small.op is None
    assert small.data.tolist() == [2, 3]
    assert large.is_constant
    assert large.data is None
    np.testing.assert_array_equal(large.numpy(), LARGE + 1)


def test_an_empty_result_is_a_constant():
    empty = ops.slice_axis(placeholder(FLOAT32, (3, 2)), 0, 2, 2)
    assert empty.numpy().shape == (0, 2)


def test_numbers_take_the_dtype_of_the_value_on_either_side():
    x = placeholder(FLOAT16, (2,))
    results = evaluate([1 - x, np.float64(4) / x, x > 1], {x: np.array([1, 2], np.float16)})
    assert [result.dtype for result in results] == [FLOAT16, FLOAT16, np.bool_]
    assert [result.tolist() for result in results] == [[0, -1], [4, 2], [False, True]]


def test_operands_that_do_not_fit_are_named():
    x = placeholder(FLOAT32, (2, 3))
    with pytest.raises(ShapeError, match="float32 and int32"):
        x + placeholder(INT32, (2, 3))
    with pytest.raises(ShapeError, match=r"\[2, 3\] and \[2\] do not broadcast"):
        x + placeholder(FLOAT32, (2,))
    with pytest.raises(ShapeError, match="not bool"):
        ops.where(x, x, x)


def test_a_computed_value_has_no_contents_outside_a_trace():
    x = placeholder(FLOAT32, ())
    with pytest.raises(Error, match="traced"):
        (x + 1).numpy()
    with pytest.raises(TypeError, match="truth value"):
        bool(x)


def test_values_remember_the_node_that_made_them():
    token = ORIGIN.set("Neg")
    made = -placeholder(FLOAT32, ())
    ORIGIN.reset(token)
    assert (made.origin, (-made).origin) == ("Neg", "")


def test_walk_lists_each_value_once_after_its_operands():
    x = placeholder(FLOAT32, ())
    shared = -x
    root = abs(shared) * shared + x
    order = walk([root, shared])
    assert len(order) == len(set(order)) == 5
    assert all(order.index(operand) < order.index(value) for value in order for operand in value.inputs)
    assert x not in walk([abs(shared)], lambda value: value is shared)


def test_deep_graphs_need_no_recursion():
    x = placeholder(INT32, ())
    y, folded = x, constant(LARGE)
    for _ in range(3000):
        y, folded = y + 1, -folded
    assert evaluate([y], {x: np.array(0, np.int32)}) == [3000]
    assert len(digest(folded)) == 16


def test_evaluate_keeps_roots_that_others_read_and_stops_at_given_values():
    x = placeholder(INT32, ())
    middle = x + 1
    assert evaluate([middle, middle * middle], {x: np.array(2, np.int32)}) == [3, 9]
    assert evaluate([middle * 2], {middle: np.array(5, np.int32)}) == [10]


def test_the_same_expression_has_the_same_digest():
    table = weight(LARGE)
    assert digest(ops.reshape(table * 2, (2, -1))) == digest(ops.reshape(table * 2, (2, -1)))
    assert digest(constant(LARGE)) == digest(constant(LARGE.copy()))


def test_different_contents_have_different_digests():
    table, square = weight(LARGE), constant(LARGE[:400].reshape(20, 20))
    values = [
        *(table, weight(LARGE + 1), table * 2, table * 3, table + 2, table - 2, 2 - table, table * 0.0, table * -0.0),
        *(ops.cast(table, FLOAT16), ops.cast(table, BFLOAT16)),
        *(ops.slice_axis(table, 0, 0, 300), ops.slice_axis(table, 0, 1, 301)),
        *(square, constant(square.data.T), constant(square.data.reshape(-1)), constant(square.data.view(np.int32))),
    ]
    assert len({digest(value) for value in values}) == len(values)
