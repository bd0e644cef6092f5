"""Indices from users' data that are out of range."""

import threading

import numpy as np
import pytest
from onnx import helper

import vkinfer
from tests.gpu.support import spy
from tests.support.graphs import make_engine, plan_of, traced
from tests.support.models import assert_same_outputs, make_model, onnxruntime_session, single_node
from tests.support.operators import floats, i64
from tests.support.plans import assert_no_hazards, assert_within_limits
from vkinfer import ops
from vkinfer.core.traits import Traits
from vkinfer.onnx.reference import run_reference

TABLE = floats(5, 4)
MICROSOFT, ML = {"domain": "com.microsoft"}, {"domain": "ai.onnx.ml"}

# The operator, its inputs given the last index, the valid range, and the node's options.
CASES = [
    ("Gather", lambda n: [TABLE, i64(0, n)], -5, 4, {}),
    ("Gather", lambda n: [TABLE.astype(np.int64), np.int32([[0, n]])], -4, 3, {"axis": 1}),
    ("GatherElements", lambda n: [TABLE, i64([0, 1], [2, n])], -4, 3, {"axis": 1}),
    ("GatherElements", lambda n: [floats(3), i64(0, n)], -3, 2, {}),
    ("GatherND", lambda n: [TABLE, i64([0, 1], [2, n])], -4, 3, {}),
    ("ScatterElements", lambda n: [TABLE, i64([0, 1], [2, n]), floats(2, 2)], -5, 4, {}),
    ("ScatterND", lambda n: [TABLE, i64([0, 1], [n, 2]), floats(2)], -5, 4, {"reduction": "add"}),
    ("TensorScatter", lambda n: [floats(1, 5, 2), floats(1, 2, 2), i64(n)], 0, 3, {"opset": 24}),
    ("ReverseSequence", lambda n: [floats(3, 2), i64(2, n)], 0, 3, {}),
    ("NegativeLogLikelihoodLoss", lambda n: [floats(3, 4), i64(0, 99, n)], -4, 3, {"ignore_index": 99}),
    ("SoftmaxCrossEntropyLoss", lambda n: [floats(2, 4), i64(0, n)], -4, 3, {}),
    ("MaxUnpool", lambda n: [floats(1, 1, 2), i64([[0, n]])], -4, 3, {"kernel_shape": [2], "strides": [2]}),
    ("RoiAlign", lambda n: [floats(2, 1, 4, 4), np.float32([[0, 0, 2, 2]]), i64(n)], 0, 1, {"sampling_ratio": 1}),
    ("RotaryEmbedding", lambda n: [floats(1, 1, 1, 8), TABLE, TABLE, i64([n])], -5, 4, {"opset": 23}),
    (
        "RNN",
        lambda n: [floats(2, 1, 3), floats(1, 2, 3), floats(1, 2, 2), None, np.int32([n])],
        0,
        2,
        {"hidden_size": 2},
    ),
    ("ArrayFeatureExtractor", lambda n: [TABLE, i64(0, n)], -4, 3, ML),
    (
        "EmbedLayerNormalization",
        lambda n: [np.int32([[0, n]]), None, TABLE, floats(2, 4), None, floats(4), floats(4)],
        -5,
        4,
        MICROSOFT | {"outputs": 2, "constants": [2, 3, 5, 6]},
    ),
]


def out_of_range(index, least, greatest, node=""):
    return pytest.raises(vkinfer.InputError, match=f"^{node}.*{index} is out of range.* from {least} to {greatest}$")


@pytest.mark.parametrize(("op_type", "inputs", "least", "greatest", "options"), CASES, ids=[c[0] for c in CASES])
def test_the_error_names_node_index_and_range_and_the_session_carries_on(
    device, op_type, inputs, least, greatest, options
):
    def feeds(index):
        return single_node(op_type, inputs(index), **options)[1]

    model, _ = single_node(op_type, inputs(0), **options)
    session = vkinfer.InferenceSession(model)
    expected = onnxruntime_session(model).run(None, feeds(greatest))
    for index in (greatest + 1, least - 1):
        with out_of_range(index, least, greatest, f'{op_type} "node"'):
            session.run(None, feeds(index))
        with out_of_range(index, least, greatest, f'{op_type} "node"'):
            run_reference(model, feeds(index))
        assert_same_outputs(session.run(None, feeds(greatest)), expected)
        session.run(None, feeds(least))


@pytest.fixture
def lookup(device):
    nodes = [helper.make_node("Gather", ["table", "ids"], ["rows"], "embed"), helper.make_node("Neg", ["rows"], ["y"])]
    return vkinfer.InferenceSession(make_model(nodes, {"ids": i64(0)}, constants={"table": TABLE}))


@pytest.mark.parametrize("index", [1 << 32, (1 << 63) - 1, -(1 << 63), -(1 << 32) + 1])
def test_an_index_is_checked_and_named_by_all_its_bits(lookup, index):
    with out_of_range(index, -5, 4):
        lookup.run(None, {"ids": i64(1, index)})


def test_a_symbolic_plan_reports_too(lookup):
    for count in range(2, 12):
        ids = np.arange(count) % 5
        np.testing.assert_array_equal(lookup.run(None, {"ids": ids})[0], -TABLE[ids])
        ids[-1] = 100 + count
        with out_of_range(100 + count, -5, 4, 'Gather "embed"'):
            lookup.run(None, {"ids": ids})
        # What the longer call left in the buffer is not checked.
        np.testing.assert_array_equal(lookup.run(None, {"ids": ids[:-1]})[0], -TABLE[ids[:-1]])


def test_one_of_many_bad_indices_is_named_with_all_its_bits(lookup):
    with pytest.raises(IndexError, match=f"index (-7|{1 << 40}) is"):
        lookup.run(None, {"ids": np.tile(i64(-7, 1 << 40), 50_000)})


@pytest.mark.parametrize("on_device", [False, True])
def test_among_runs_that_do_not_wait_only_the_faulty_one_raises(lookup, on_device):
    feeds = [vkinfer.tensor(i64(0, n)) if on_device else i64(0, n) for n in (1, 2, 7, 3, 4, 1)]
    results = [lookup.run(None, {"ids": ids}, as_tensors=True)[0] for ids in feeds]
    faulty = results.pop(2)
    np.testing.assert_array_equal([y.numpy()[1] for y in results], -TABLE[[1, 2, 3, 4, 1]])
    negate = vkinfer.InferenceSession(single_node("Neg", [TABLE])[0])
    for read in (faulty.numpy, faulty[0].tolist, (faulty * 2).sum().item, lambda: negate.run(None, {"x0": faulty})):
        with out_of_range(7, -5, 4, 'Gather "embed"'):
            read()
    assert negate.run(None, {"x0": results[0]})[0].tolist() == TABLE[:2].tolist()


def test_a_fault_early_in_a_long_loop_is_raised_at_its_end(device):
    step = vkinfer.jit(lambda total, table, ids: total + table[ids])
    total, table, good = vkinfer.zeros((1, 4)), vkinfer.tensor(TABLE), vkinfer.tensor(i64(1))
    for number in range(200):
        total = step(total, table, vkinfer.tensor(i64(9)) if number == 3 else good)
        assert len(vkinfer.tensors.device_array_of(total).allocation.pending_errors) <= 4
    with out_of_range(9, -5, 4):
        total.numpy()


def test_a_write_in_place_skips_bad_indices_and_raises_once(device):
    @vkinfer.jit
    def write(x, rows, columns):
        x[rows, columns] = 1

    x = vkinfer.zeros((2, 2))
    write(x, vkinfer.tensor(i64(0, 1)), vkinfer.tensor(i64(1, -3)))
    with out_of_range(-3, -2, 1):
        x.numpy()
    assert x.tolist() == [[0, 1], [0, 0]]


def test_a_gradient_alone_reports(device):
    gradient = vkinfer.grad(lambda table, ids: table[ids].sum())
    with out_of_range(5, -5, 4):
        gradient(vkinfer.tensor(TABLE), vkinfer.tensor(i64(5))).numpy()


def test_each_thread_gets_its_own_error(lookup):
    named = {}

    def work(index):
        for _ in range(20):
            try:
                found = lookup.run(None, {"ids": i64(index)}, as_tensors=index % 2 == 0)[0].tolist()
            except IndexError as error:
                found = int(str(error).split()[3])
            named.setdefault(index, []).append(found)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert named == {n: [n if n >= 5 else [(-TABLE[n]).tolist()]] * 20 for n in range(1, 9)}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_table_past_a_binding_reports_within_the_least_limits(device, dtype):
    table = np.arange(4096, dtype=dtype).reshape(1024, 4)
    engine = make_engine(device, "minimal", max_binding_bytes=4096)
    take = traced(engine, lambda table, ids: ops.take(table, ids, checked=True))
    np.testing.assert_array_equal(take(table, i64(1023, -1024, 500))[0], table[[1023, 0, 500]])
    with out_of_range(1024, -1024, 1023):
        take(table, i64(0, 1024, 500))


def test_checking_adds_no_launch_and_no_barrier():
    def plan(checked):
        def function(a, b, ids):
            return [ops.relu(ops.take(table, ids, checked=checked)) for table in (a, b)]

        return plan_of(function, TABLE, TABLE, i64(0, 1))

    assert list(map(len, plan(True).barrier_groups)) == list(map(len, plan(False).barrier_groups)) == [2]
    assert_within_limits(plan(True), Traits())
    assert_no_hazards(plan(True))


def test_a_checked_run_is_one_submission(lookup, monkeypatch):
    lookup.run(None, {"ids": i64(1)})
    submissions = spy(monkeypatch, "vkQueueSubmit")
    lookup.run(None, {"ids": i64(2)})
    assert len(submissions) == 1
