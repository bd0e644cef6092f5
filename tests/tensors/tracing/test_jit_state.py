"""A jitted function and a gradient see the Python state of each call, not that of the first."""

# ruff: noqa: PLW0108, PLW0603 (How a function reaches a name is what is tested.)

import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import vkinfer
from vkinfer.tensors.tracing import jitting

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("error:jit traces:vkinfer.PerformanceWarning")]

SCALE = 1
config = types.ModuleType("config")
Pair = collections.namedtuple("Pair", "first second")


def array(number):
    return np.full(2, number, np.float32)


def tensor(number):
    return vkinfer.tensor(array(number))


def first(result):
    return result.tolist()[0]


@pytest.fixture
def traces(monkeypatch):
    """Counts traces without giving the function a side effect."""
    made, trace_call = [], jitting.trace_call
    monkeypatch.setattr(jitting, "trace_call", lambda *args, **options: made.append(1) or trace_call(*args, **options))
    return made


@pytest.fixture
def plans(monkeypatch):
    made, replay = [], jitting.replay
    monkeypatch.setattr(jitting, "replay", lambda *args: made.append(1) or replay(*args))
    return made


class Box:
    def __init__(self, w=None):
        self.w = w

    def __call__(self, x):
        return x * self.w


class Slotted:
    __slots__ = ("__w", "unset")

    def put(self, w):
        self.__w = w

    @property
    def weight(self):
        return self.__w


@dataclasses.dataclass
class Record:
    w: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


def holders():
    """Yield a function of x, its further arguments, and a way to put a new weight where the function finds it."""

    def on(owner, name="w", wrap=lambda w: w):
        return lambda w: setattr(owner, name, wrap(w))

    box = Box()
    yield "attribute", lambda x, b: x * b.w, [box], on(box)
    yield "callable object", box, [], on(box)
    yield "bound method", box.__call__, [], on(box)
    yield "partial", functools.partial(lambda b, x: x * b.w, box), [], on(box)
    yield "default object", lambda x, b=box: x * b.w, [], on(box)
    yield "function as argument", lambda x, f: f(x), [box.__call__], on(box)
    yield "nested object", lambda x, b: b.w(x), [box], on(box, wrap=Box)
    yield "list", lambda x, b: x * b.w[1], [box], on(box, wrap=lambda w: [0, w])
    yield "dict", lambda x, b: x * b.w["k"], [box], on(box, wrap=lambda w: collections.OrderedDict(k=w))
    yield "tuples", lambda x, b: x * b.w[0].second, [box], on(box, wrap=lambda w: (Pair(w, w),))
    yield "deque", lambda x, b: x * b.w[0], [box], on(box, wrap=lambda w: collections.deque([w]))
    yield "user dict", lambda x, b: x * b.w["k"], [box], on(box, wrap=lambda w: collections.UserDict(k=w))
    yield "frozen", lambda x, b: x * b.w.w, [box], on(box, wrap=Frozen)
    yield "partial's array", lambda x, b: b.w(x), [box], on(box, wrap=lambda w: functools.partial(np.multiply, w))
    yield "computed name", lambda x, b: x * getattr(b, f"w{len(x)}"), [box], on(box, "w2")
    for owner in (Record(), types.SimpleNamespace(), argparse.Namespace(), threading.local()):
        yield type(owner).__name__, lambda x, b: x * b.w, [owner], on(owner)
    slotted = Slotted()
    yield "slots", lambda x, b: x * b.weight, [slotted], slotted.put
    base = type("Base", (), {})
    yield "class attribute", lambda x, b: x * b.w, [type("Derived", (base,), {})()], on(base)

    def with_default(x, w=None, *, v=1):
        return x * w * v

    yield "default", with_default, [], on(with_default, "__defaults__", lambda w: (w,))


@pytest.mark.parametrize("make", [tensor, array])
@pytest.mark.parametrize("case", list(holders()), ids=lambda case: case[0])
def test_tensors_and_arrays_on_attributes_are_inputs(case, make, traces):
    _, function, arguments, put = case
    jitted, x = vkinfer.jit(function), tensor(1)
    for number in (2, 3):
        w = make(number)
        put(w)
        assert first(jitted(x, *arguments)) == number
        w *= 10
        assert first(jitted(x, *arguments)) == first(function(x, *arguments)) == 10 * number
    assert len(traces) == 1


@pytest.mark.parametrize("case", list(holders()), ids=lambda case: case[0])
def test_plain_values_on_attributes_are_noticed(case, traces):
    _, function, arguments, put = case
    jitted, x = vkinfer.jit(function), tensor(1)
    for number in (2.0, 3.0, 2.0, 0.0, -0.0):
        put(number)
        assert repr(first(jitted(x, *arguments))) == repr(number)
    assert len(traces) == 4


def test_instances_share_a_trace_and_may_shadow_their_class(traces):
    class Net:
        w = tensor(2)

        @vkinfer.jit
        def forward(self, x):
            return x * self.w + (self.bias if hasattr(self, "bias") else 0)

    a, b, x = Net(), Net(), tensor(1)
    assert [first(a.forward(x)), first(b.forward(x)), len(traces)] == [2, 2, 1]
    a.w, b.bias = tensor(5), 1
    assert [first(a.forward(x)), first(b.forward(x))] == [5, 3]


def test_attributes_that_no_code_mentions_need_no_trace(traces):
    box, jitted = Box(tensor(2)), vkinfer.jit(lambda b, x: b(x))
    for step in range(3):
        box.step, box.loader = step, iter([])
        assert first(jitted(box, tensor(1))) == 2
    assert len(traces) == 1


def test_a_trace_keeps_no_tensor_or_instance_alive():
    box, jitted = Box(tensor(2)), vkinfer.jit(lambda b, x: b(x))
    x = tensor(1)
    jitted(box, x)
    references = list(map(weakref.ref, (box, box.w, x)))
    del box, x
    assert [reference() for reference in references] == [None] * 3


def test_an_array_that_only_numpy_can_use_is_a_constant_that_is_watched():
    def solve(b, x):
        b.calls += 1
        return x @ np.linalg.inv(b.w) if b.w[0, 0] > 0 else x

    box, jitted = Box(np.eye(2, dtype=np.float32) * 2), vkinfer.jit(solve)
    box.calls = 0
    assert first(jitted(box, tensor(1))) == 0.5
    box.w *= 2
    assert [first(jitted(box, tensor(1))), box.calls, type(box.w)] == [0.25, 2, np.ndarray]


def scaled(x):
    return x * SCALE


class Scaler:
    def __init__(self):
        self.factor = SCALE

    def __mul__(self, x):
        return x * self.factor


def imported(x):
    from config_for_jit import scale

    return x * scale


@pytest.mark.parametrize("make", [tensor, array, float])
@pytest.mark.parametrize("wrap", [vkinfer.jit, lambda f: vkinfer.grad(lambda x: f(x).sum())], ids=["jit", "grad"])
def test_rebound_names_are_noticed(make, wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, "config_for_jit", config)
    variable = contextvars.ContextVar("scale")
    inner, vectorized = vkinfer.jit(scaled), np.vectorize(lambda _: number)
    functions = [
        lambda x: x * w,
        lambda x: x * SCALE,
        lambda x: scaled(x),
        lambda x: inner(x),
        lambda x: sum([part * SCALE for part in [x]]),
        lambda x: Scaler() * x,
        lambda x: x * config.scale,
        lambda x: x * table["w"],
        lambda x: x * variable.get(),
        lambda x: helper(x),
        lambda x: x * vectorized(0).astype(np.float32),
        imported,
    ]
    wrapped = list(map(wrap, functions))
    for number in (2, 3, 4):
        w = config.scale = make(number)
        table, helper = {"w": w}, (lambda x, w=w: x * w) if number < 4 else (lambda x: x * 4)
        variable.set(w)
        monkeypatch.setitem(globals(), "SCALE", w)
        assert [first(function(tensor(1))) for function in wrapped] == [number] * len(functions)


def test_outside_arrays_are_watched_for_writes_and_their_plan_is_shared(traces, plans):
    data = np.ones((600, 2), np.float32)
    view = data.T
    view.flags.writeable = False
    jitted = vkinfer.jit(lambda x: x * view[:, -1] * 2)
    for number in (2, 3, 4, 5, 5):
        data[-1] = number
        assert first(jitted(tensor(1))) == 2 * number
    assert (len(traces), len(plans)) == (4, 2)


def test_containers_enums_identities_and_the_environment_are_noticed(monkeypatch):
    Mode = enum.Enum("Mode", "ADD SUB")
    a, b = Box(), Box()
    sizes, flags, by_key, by_id = list(range(40)), set(), {a: 10, b: 20}, {id(a): 100, id(b): 200}
    by_value = vkinfer.jit(lambda x, m: x * (sum(sizes) + len(flags) + int(os.environ["N"])) * (m is Mode.ADD))
    monkeypatch.setenv("N", "0")
    for change in (lambda: None, sizes.pop, lambda: flags.add(1), lambda: monkeypatch.setenv("N", "7")):
        change()
        assert [first(by_value(tensor(1), m)) for m in Mode] == [first(by_value.__wrapped__(tensor(1), Mode.ADD)), 0]
    for function, expected in ((lambda x, k: x * by_key[k], [10, 20]), (lambda x, k: x * by_id[id(k)], [100, 200])):
        jitted = vkinfer.jit(function)
        assert [first(jitted(tensor(1), key)) for key in (a, b)] == expected


def test_assignments_take_effect_in_every_call(monkeypatch, plans):
    monkeypatch.setitem(globals(), "SCALE", 0)
    box, weights, history = Box(tensor(1)), {"w": tensor(1)}, []

    @vkinfer.jit
    def step(box, weights, x):
        global SCALE
        SCALE += 1
        box.w, box.last = box.w + x * SCALE, x
        weights["w"] = weights["w"] * 2
        history.append(box.w)

    with pytest.warns(vkinfer.PerformanceWarning, match="again in each call, since it assigns") as caught:
        for _ in range(4):
            step(box, weights, tensor(2))
    assert [warning.filename for warning in caught] == [__file__]
    assert [SCALE, first(box.w), first(box.last), first(weights["w"])] == [4, 21, 2, 16]
    assert list(map(first, history)) == [3, 7, 13, 21]
    assert len(plans) <= 3


def test_appended_tensors_and_returned_objects_have_contents():
    history = []
    appending, returning = vkinfer.jit(lambda x: history.append(x)), vkinfer.jit(lambda x: Record(x + 1))
    for number in (1, 2):
        appending(tensor(number))
        assert first(returning(tensor(number)).w) == number + 1
    assert list(map(first, history)) == [1, 2]


def test_what_a_function_sets_up_in_its_first_call_is_replayed_afterwards(traces):
    @vkinfer.jit
    def lazy(box, x):
        logging.getLogger(__name__).debug("tracing")
        if box.w is None:
            box.w = vkinfer.ones(x.shape) * 3
        return box(x)

    box = Box()
    assert [first(lazy(box, tensor(number))) for number in range(5)] == [0, 3, 6, 9, 12]
    assert len(traces) == 2


def test_a_failed_trace_leaves_attributes_as_they_were():
    def fail(box, x):
        box.w, box.new = box.w * x, x
        return float(x.sum())

    for w in (tensor(2), array(2)):
        box = Box(w)
        with pytest.raises(vkinfer.InputError, match="contents are not known"):
            vkinfer.jit(fail)(box, tensor(1))
        assert list(vars(box)) == ["w"]
        assert box.w is w


def test_hidden_tensors_and_files_are_read_in_each_call(tmp_path):
    cached, path = functools.cache(vkinfer.ones), tmp_path / "scale"
    reading, hidden = vkinfer.jit(lambda x: x * int(path.read_text())), vkinfer.jit(lambda x: x * cached(2))
    for number in (2, 3):
        path.write_text(str(number))
        cached.cache_clear()
        cached(2).fill_(number)
        assert [first(reading(tensor(1))), first(hidden(tensor(1)))] == [number, number]


def test_what_is_too_large_to_check_is_traced_in_each_call():
    batches = [array(number) for number in range(jitting.MAX_ITEMS + 1)]
    jitted = vkinfer.jit(lambda x: x * batches[-1] * sys.modules["math"].pow(1, 1))
    for number in (2, 3):
        batches[-1] = array(number)
        assert first(jitted(tensor(1))) == number


def unrepeatable():
    generator, numbers = np.random.default_rng(0), iter(range(9))
    return [
        lambda x: x * generator.random(),
        lambda x: x * np.random.rand(),  # noqa: NPY002
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * random.random(),
        lambda x: x * random.gauss(0, 1),
        lambda x: x * next(numbers),
        lambda x: x * time.perf_counter(),
    ]


@pytest.mark.parametrize("function", unrepeatable())
def test_jit_refuses_what_is_new_in_each_call_and_grad_runs_it(function):
    with pytest.raises(vkinfer.InputError, match="pass it in as an array"):
        vkinfer.jit(function)(tensor(1))
    slope = vkinfer.grad(lambda x: function(x).sum())
    assert len({first(slope(np.float64([1, 1]))) for _ in range(3)}) == 3


def test_generators_that_are_seeded_inside_or_left_alone_allow_a_replay(traces):
    generator = np.random.default_rng(0)
    jitted = vkinfer.jit(lambda x, noisy: x * (generator if noisy else np.random.default_rng(1)).integers(99).item())
    assert [first(jitted(tensor(1), False)) for _ in range(2)] == [np.random.default_rng(1).integers(99)] * 2
    assert len(traces) == 1


def test_a_gradient_is_replayed_unless_its_function_has_side_effects(traces, plans, capsys):
    pure = vkinfer.grad(lambda w: (np.tanh(w) * 0 + w * batch).sum())
    for number in range(3):
        batch = tensor(number)
        assert first(pure(tensor(1))) == number
    assert (len(traces), len(plans)) == (1, 1)

    def loss(w, box):
        print("called")
        box.w = (w * w).sum()
        return box.w

    talking, box = vkinfer.grad(loss), Box()
    for number in range(3):
        assert [first(talking(tensor(number), box)), box.w.item()] == [2 * number, 2 * number**2]
    assert (capsys.readouterr().out, len(plans)) == ("called\n" * 3, 2)


def test_weights_in_an_object_are_not_passed_off_as_their_gradient():
    with pytest.raises(vkinfer.InputError, match="tensors in a Box"):
        vkinfer.grad(lambda p: p[1](p[0]).sum())([tensor(1), Box(tensor(2))])


def test_threads_may_trace_with_one_instance():
    def slow(box, x):
        time.sleep(0.01)
        return box(x)

    box, jitted, results = Box(array(2)), vkinfer.jit(slow), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: first(jitted(box, n * vkinfer.ones((n, 2), "f4"))[0])}))
        for n in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, type(box.w)) == ({1: 2, 2: 4, 3: 6}, np.ndarray)
