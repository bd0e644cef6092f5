"""Plans are traced once for each signature, and then replayed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.gpu.support import spy
from tests.support.graphs import assert_close, check, traced, whole
from vkinfer import ops
from vkinfer.runtime import TracedFunction


def test_a_plan_is_traced_once_for_each_shape_and_dtype(engine):
    traces = []

    def double(x):
        traces.append((x.shape, x.dtype))
        return x * 2

    run = traced(engine, double)
    for seed in range(3):
        for x in (whole(4, seed=seed), whole(2, 2, seed=seed), whole(4, dtype=np.int32, seed=seed)):
            assert_close(*run(x), x * 2)
    assert len(traces) == len(set(traces)) == 3


def test_the_static_argument_chooses_a_plan_and_extra_comes_back(engine):
    function = TracedFunction(engine, lambda values, factor: ([values[0] * factor], f"times {factor}"))
    x = whole(4)
    for factor in (2, 3, 2):
        (y,), extra = function([x], factor)
        assert_close(y, x * factor)
        assert extra == f"times {factor}"


def test_a_warm_run_builds_records_and_allocates_nothing(engine, monkeypatch):
    weights = whole(16, 8)
    run = traced(engine, lambda x: ops.relu(ops.matmul(x, ops.constant(weights))))
    run(whole(4, 16))
    unwanted = ["vkCreateComputePipelines", "vkCmdDispatch", "vkUpdateDescriptorSets", "vkAllocateMemory"]
    calls = {name: spy(monkeypatch, name) for name in [*unwanted, "vkQueueSubmit"]}
    x = whole(4, 16, seed=1)
    assert_close(*run(x), np.maximum(x @ weights, 0))
    assert {name: len(made) for name, made in calls.items() if made} == {"vkQueueSubmit": 1}


def test_a_new_length_needs_no_new_pipeline(engine):
    run = traced(engine, lambda x: ops.relu(x) + 1)
    run(whole(5, 8))
    built = engine.device.pipelines_built
    for rows in range(6, 12):
        run(whole(rows, 8))
    assert engine.device.pipelines_built == built


def test_results_alias_nothing(engine):
    table = whole(4)

    def outputs(x):
        doubled = x * 2
        return doubled, doubled, x, ops.reshape(x, (2, 2)), ops.constant(table)

    run, x = traced(engine, outputs), whole(4, seed=1)
    first, second = run(x), run(x + 1)
    arrays = [x, table, *first, *second]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])
    assert all(array.flags.writeable and array.flags.owndata for array in first)
    for actual, expected in zip(first, [x * 2, x * 2, x, x.reshape(2, 2), table], strict=True):
        assert_close(actual, expected)


def test_feeds_may_be_strided_read_only_empty_or_unused(engine):
    strided = whole(6, 8).T[::2, ::-1]
    strided.flags.writeable = False
    check(engine, lambda x, empty, unused: (ops.concat([x, empty], 0), -empty), strided, whole(0, 6), whole(3))


def test_a_scalar_comes_back_as_an_array(engine):
    (result,) = check(engine, lambda x: x * 2, np.array(3, np.float32))
    assert isinstance(result, np.ndarray)


def test_threads_share_an_engine(engine):
    def scaled_by_count(x):
        return x * float(ops.reduce("maximum", x).numpy())

    run = traced(engine, scaled_by_count)

    def work(number):
        x = np.full(4 + number % 3 * 4, number % 5, np.float32)
        assert_close(*run(x), x * x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(120)))
