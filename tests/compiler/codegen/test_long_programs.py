"""Long series of exponentials, in each place where ops fuse. CI also runs these on SwiftShader."""

import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, with_outliers
from vkinfer import ops

WEIGHTS = ops.constant(normal(64, 40) / 8)


def series(x):
    for _ in range(4):
        x = ops.exp(-ops.elementwise("sigmoid", x))
    return x


PLACES = {
    "alone": series,
    "before a reduction": lambda x: ops.reduce("add", series(x), [1]),
    "before a matmul": lambda x: ops.matmul(series(x), WEIGHTS),
    "after a matmul": lambda x: series(ops.matmul(x, WEIGHTS)),
    "after a norm": lambda x: series(ops.normalize(x, -1, 1e-5)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_series_of_exponentials_is_one_launch_that_keeps_nan(device, place):
    engine, x = make_engine(device), with_outliers(normal(48, 64))
    assert len(plan_of(PLACES[place], x, target=engine.target).launches) == 1
    check(engine, PLACES[place], x, tolerance=1e-5)
