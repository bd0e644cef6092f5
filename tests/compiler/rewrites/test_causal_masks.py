"""The masks of exporters that become the band of an attention, and those that must stay."""

import numpy as np
import pytest

from tests.support.attention import TOLERANCES, attend, hiding, operands
from tests.support.graphs import check, make_engine, normal, plan_of, reference
from tests.support.kernel_choices import LARGE, assert_symbolic
from vkinfer import ops
from vkinfer.compiler.rewrites.causal_masks import causal_diagonal, hides_nothing
from vkinfer.core.dtypes import BOOL, FLOAT32, INT64
from vkinfer.core.graph import placeholder
from vkinfer.core.symbolic import ShapeEnv, traced_value
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.lowerings.structure.generators import triangle

STORED = np.tri(300, dtype=np.float32)[None, None]
FLAWED = STORED.copy()
FLAWED[..., 15, 3] = 0


def additive(visible, fill=-np.inf):
    return ops.where(visible, ops.constant(0, FLOAT32), fill)


def sliced(stored, queries, keys, step=1):
    rows = ops.slice_axis(ops.constant(stored), 2, keys - queries, keys)
    return ~ops.equal(ops.slice_axis(rows, 3, 0, keys * step, step), 0)


def compared(queries, keys):
    return ops.positions([keys], 0, INT64) < ops.unsqueeze(ops.positions([queries], 0, INT64) + (keys - queries), [1])


# Each case: a mask for some queries and keys, and its diagonal for 20 queries and 33 keys.
CASES = {
    "lower triangle": (lambda q, k: triangle(ops.full((q, k), True, BOOL), upper=0), 0),
    "upper triangle": (lambda q, k: triangle(ops.full((q, k), -np.inf, FLOAT32), ops.constant(np.int64(3))), 2),
    "slice of a stored triangle": (lambda q, k: additive(sliced(STORED, q, k)), 13),
    "compared positions": (lambda q, k: ops.broadcast_to(compared(q, k), (2, 1, q, k)), 12),
    "a flawed triangle": (lambda q, k: sliced(FLAWED, q, k), None),
    "every other key": (lambda q, k: sliced(STORED, q, k, 2), None),
    "a finite penalty": (lambda q, k: additive(compared(q, k), -1e4), None),
    "the past is hidden": (lambda q, k: ~compared(q, k), None),
    "one row for all": (lambda q, k: ops.broadcast_to(ops.slice_axis(compared(q, k), 0, 0, 1), (q, k)), None),
    "a window": (lambda q, k: compared(q, k) & triangle(ops.full((q, k), True, BOOL)), None),
    "padding": (lambda q, k: compared(q, k) & placeholder(BOOL, [k]), None),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_what_is_causal(case, symbolic):
    mask, diagonal = CASES[case]
    shape_env = ShapeEnv()
    sizes = [shape_env.variable(size, 2, 100) if symbolic else size for size in (20, 33)]
    assert traced_value(causal_diagonal(mask(*sizes), *sizes)) == diagonal
    if diagonal is not None:
        (contents,) = reference(lambda: mask(20, 33))
        assert ((contents if contents.dtype == BOOL else contents == 0) == np.tri(20, 33, diagonal)).all()


def from_row(first, queries, keys):
    return ops.broadcast_to(ops.unsqueeze(ops.positions([queries], 0, INT64) >= first, [1]), (2, 1, queries, keys))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (lambda q, k: ops.constant(np.zeros((2, 1, 20, 33), np.float32)), True),
        (lambda q, k: from_row(0, q, k), True),
        (lambda q, k: additive(from_row(0, q, k)), True),
        (lambda q, k: from_row(1, q, k), False),
        (lambda q, k: ~from_row(0, q, k), False),
        (lambda q, k: ops.full((q, k), 1, FLOAT32), False),
        (lambda q, k: ops.constant(np.float32([0] * 32 + [-np.inf])), False),
        *[(mask, False) for mask, _ in CASES.values()],
    ],
)
def test_what_hides_nothing(mask, expected):
    shape_env = ShapeEnv()
    assert hides_nothing(mask(20, 33)) == expected
    assert hides_nothing(mask(*[shape_env.variable(size, 2, 100) for size in (20, 33)])) == expected


@pytest.mark.parametrize("hide", [lambda x, mask: x + additive(mask), lambda x, mask: ops.where(mask, x, -9)])
def test_a_mask_that_hides_nothing_is_not_read(hide):
    def function(q, k, v):
        return ops.matmul(ops.softmax(hide(ops.matmul(q, ops.move_axis(k, -1, -2)), from_row(0, 20, 33))), v)

    (launch,) = plan_of(function, normal(2, 4, 20, 16), *[normal(2, 4, 33, 16)] * 2, target=Target(LARGE)).launches
    assert all(binding.storage.constant is None for binding in launch.bindings)


def padded(q, k, v, padding):
    return attend(q, k, v, additive(sliced(STORED, q.shape[2], k.shape[2])), padding)


def selected(q, k, v, _):
    visible = sliced(STORED, q.shape[2], k.shape[2])
    return ops.matmul(ops.softmax(ops.where(visible, ops.matmul(q, ops.move_axis(k, -1, -2)) / 4, -np.inf)), v)


@pytest.mark.parametrize("function", [padded, selected])
def test_no_causal_mask_is_stored(function):
    (launch,) = plan_of(function, *operands(20, 33), normal(33), target=Target(LARGE)).launches
    assert launch.params["last_diagonal"] == 13
    assert all(binding.storage.constant is None for binding in launch.bindings)


@pytest.mark.parametrize("function", [padded, selected])
def test_results_are_those_of_the_mask(device, function):
    engine = make_engine(device)
    check(engine, function, *operands(20, 33), hiding(np.arange(33) < 15), tolerance=TOLERANCES[False])
    assert_symbolic(engine, function, lambda n: [*operands(n, n + 5), normal(n + 5)], 1e-4, lengths=(9, 10, 11, 17))
