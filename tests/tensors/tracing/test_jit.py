from collections import namedtuple
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkinfer
from benchmarks.probes.elementwise import ten_operations
from tests.support.graphs import normal
from tests.tensors.support import agree, counting, jitted
from vkinfer.gpu import Device, Dispatch

pytestmark = pytest.mark.device


def test_a_function_is_traced_once_and_replayed_as_one_kernel(monkeypatch):
    traces, recorded, record = [], [], Device.record

    @vkinfer.jit
    def chain(x):
        traces.append(x.shape)
        return ten_operations(x)

    def counted(self, commands, **options):
        recorded.append(sum(isinstance(command, Dispatch) for command in commands))
        return record(self, commands, **options)

    monkeypatch.setattr(Device, "record", counted)
    for seed in range(12):
        x = normal(50, 50, seed=seed)
        np.testing.assert_allclose(chain(vkinfer.tensor(x)[::-1]).numpy(), ten_operations(x[::-1]), atol=1e-5)
    assert traces == [(50, 50)]
    assert set(recorded) == {1}
    assert len(recorded) <= 3


def test_arguments_and_results_may_be_nested_and_hold_arrays_and_plain_values():
    Pair = namedtuple("Pair", "low high")

    @vkinfer.jit
    def function(parts, *, scale):
        total = parts["a"] + sum(parts["b"])
        return {"ends": Pair(total.min(), total.max() * scale), "rest": [vkinfer.ones(2), "text", None, 0.5]}

    parts = {"a": vkinfer.arange(3.0), "b": [counting(3), 1]}
    for scale in (2, 3):
        result = function(parts, scale=scale)
        assert (result["ends"].low.item(), result["ends"].high.item()) == (1, 5 * scale)
        assert [result["rest"][0].tolist(), *result["rest"][1:]] == [[1, 1], "text", None, 0.5]


def test_numbers_that_are_equal_but_not_alike_have_their_own_traces():
    scaled, one = vkinfer.jit(lambda x, factor: x * factor), vkinfer.ones(1, bool)
    assert [scaled(one, factor).dtype.kind for factor in (True, 1)] == ["b", "i"]
    assert [scaled(one, factor).dtype.kind for factor in (np.int8(1), np.float32(1))] == ["i", "f"]
    assert [np.signbit(scaled(vkinfer.ones(1), zero).item()) for zero in (0.0, -0.0)] == [False, True]


def test_tensors_from_outside_are_read_anew_in_each_call():
    weights = vkinfer.tensor(counting(2, 3))
    layer = vkinfer.jit(vkinfer.jit(lambda x: x @ weights.T))
    assert layer(vkinfer.ones(3)).tolist() == [3, 12]
    weights[0] = 2
    assert layer(vkinfer.ones(3)).tolist() == [6, 12]
    weights.dispose()
    with pytest.raises(vkinfer.InputError, match="disposed"):
        layer(vkinfer.ones(3))


def test_writes_reach_arguments_and_outside_tensors():
    calls = vkinfer.zeros((), np.int32)

    def update(x):
        row, old = x[1], x.copy()
        x.T[::-2] *= 2
        x[0, 1:] = row[:-1]
        return row - old[1]

    @vkinfer.jit
    def counted(x):
        calls[...] += 1
        return update(x)

    x, t = counting(6, 4), vkinfer.tensor(counting(6, 4))
    for _ in range(2):
        np.testing.assert_array_equal(counted(t[::2]).numpy(), update(x[::2]))
        np.testing.assert_array_equal(t.numpy(), x)
    assert calls.item() == 2


def test_empty_tensors_pass_through():
    agree(jitted, lambda x, y: np.concatenate([x, y]).sum(0) + x.sum(0), counting(0, 3), counting(2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x if x.sum() > 0 else y, "contents are not known"),
        (lambda x, y: np.asarray(x), "contents are not known"),
        (lambda x, y: x[x > 0], "numpy.where"),
        (lambda x, y: x.fill_(0), "shares storage"),
    ],
)
def test_what_a_trace_cannot_do_is_refused_and_changes_nothing(function, message):
    t = vkinfer.ones(4)
    with pytest.raises(vkinfer.InputError, match=message):
        vkinfer.jit(function)(t, t[1:])
    assert (t + 1).tolist() == [2] * 4


def test_unhashable_arguments_written_arrays_and_escaped_tensors_are_refused():
    escaped = []
    vkinfer.jit(escaped.append)(vkinfer.ones(1))
    with pytest.raises(vkinfer.InputError, match="return it"):
        escaped[0] + 1
    with pytest.raises(vkinfer.InputError, match="hashable"):
        vkinfer.jit(len)({1})
    with pytest.raises(vkinfer.InputError, match="pass a tensor"):
        vkinfer.jit(lambda x: x.fill_(0))(counting(2))


VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[1:, :-1],
    lambda x: x[:-1, 1:],
    lambda x: x[:, ::2],
    lambda x: x[None][0, ::-3],
]
views = st.lists(st.sampled_from(VIEWS), max_size=2)


@given(st.lists(st.tuples(views, views, st.booleans()), min_size=1, max_size=2), st.sampled_from(["f4", "u1"]))
@settings(max_examples=12)
def test_overlapping_writes_agree_with_numpy_both_eagerly_and_traced(writes, dtype):
    def update(x):
        for to_target, to_source, adds in writes:
            target, source = (reduce(lambda view, step: step(view), steps, x) for steps in (to_target, to_source))
            common = tuple(map(slice, np.minimum(target.shape, source.shape)))
            if adds:
                target[common] += source[common]
            else:
                target[common] = source[common]

    expected = counting(24, 24, dtype=dtype)
    update(expected)
    for function in (update, vkinfer.jit(update)):
        t = vkinfer.tensor(counting(24, 24, dtype=dtype))
        function(t)
        np.testing.assert_array_equal(t.numpy(), expected)
