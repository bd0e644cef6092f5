"""jit notices changes to state that it cannot see from the function's own code, or that looks constant."""

import gc
import importlib
import sys

import numpy as np
import pytest

import vkinfer

pytestmark = pytest.mark.device

PACKAGE = """
import time

import numpy as np

from . import settings

SCALE, TABLE, calls = 2.0, np.ones(1, np.float32), []


class Limits:
    high = 1.0


def inner(x):
    calls.append(1)
    return x * SCALE * settings.gain * Limits.high * TABLE


def middle(x):
    return inner(x)


def outer(x):
    return middle(x)


def draw():
    return np.random.rand()


def on_collection(*_):
    return time.time()


def noisy(x):
    return x + draw()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages" / "deep_package"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(PACKAGE)
    (folder / "settings.py").write_text("gain = 1.0")
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("deep_package")
    del sys.modules["deep_package"], sys.modules["deep_package.settings"]


def test_state_deep_in_an_installed_package_is_guarded(package):
    x, outer = vkinfer.ones(1), package.outer
    jitted = vkinfer.jit(lambda x: outer(x) + 0)
    changes = [
        lambda: None,
        lambda: setattr(package, "SCALE", 3.0),
        lambda: setattr(package.settings, "gain", 5.0),
        lambda: setattr(package.Limits, "high", 7.0),
        lambda: package.TABLE.fill(11),
    ]
    for change, expected in zip(changes, [2, 3, 15, 105, 1155], strict=True):
        change()
        assert [jitted(x).item() for _ in range(3)] == [expected] * 3
    assert len(package.calls) == len(changes)
    package.inner = lambda x: -x
    assert jitted(x).item() == -1


def test_what_the_garbage_collector_calls_is_not_taken_for_part_of_the_function(package):
    x, outer, threshold = vkinfer.ones(1), package.outer, gc.get_threshold()
    jitted = vkinfer.jit(lambda x: outer(x) + 0)
    gc.callbacks.append(package.on_collection)
    gc.set_threshold(10)
    try:
        assert [jitted(x).item() for _ in range(2)] == [2, 2]
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(package.on_collection)
    assert len(package.calls) == 1


def test_random_numbers_deep_in_an_installed_package_are_drawn_in_each_call(package):
    x, noisy = vkinfer.zeros(1), package.noisy
    jitted = vkinfer.jit(lambda x: noisy(x) + 0)
    with pytest.warns(vkinfer.PerformanceWarning, match="calls a package"):
        assert len({jitted(x).item() for _ in range(3)}) == 3


@pytest.mark.parametrize("wrap", [vkinfer.jit, vkinfer.grad])
def test_a_read_only_array_that_changes_is_noticed(wrap, tmp_path):
    written = np.memmap(tmp_path / "data", np.float32, "w+", shape=2)
    frozen = np.ones(2, np.float32)
    earlier_view, frozen.flags.writeable = frozen[:], False
    for target, array in [(written, np.memmap(tmp_path / "data", np.float32, "r")), (earlier_view, frozen)]:
        function = wrap(lambda x: (x * np.asarray(array[:1])).sum())  # noqa: B023
        for number in (2, 3):
            target[:] = number
            assert function(vkinfer.ones(1)).item() == number
