"""Ctrl-C, wherever Python may deliver it: on entering a function, and on returning from C."""

import contextlib
import gc
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import vkinfer
from tests.faults.support import answers, embedder
from vkinfer.gpu.vulkan.api import vk
from vkinfer.runtime.plans import plan_cache

STRIDE = int(os.environ.get("VKINFER_TEST_STRIDE", "20"))
"""1 interrupts at every location."""
STATEFUL = tuple(
    str(Path(vkinfer.__file__).parent / part) for part in ("gpu", "runtime", "session.py", "tensors/tracing/jitting.py")
)


@contextlib.contextmanager
def interrupted_at(wanted, seen):
    """Raise KeyboardInterrupt on first reaching the location `wanted`, and note all locations in `seen`."""

    def profile(frame, event, argument):
        code = frame.f_code
        if event == "return" and code.co_name == "vulkan_call":
            frame, event = frame.f_back, "c_return"
            code = frame.f_code
        # Python swallows an exception in a finaliser, or in a generator that is being closed.
        swallowed = code.co_name in ("__del__", "<lambda>") or (
            event == "call" and code.co_flags & inspect.CO_GENERATOR
        )
        if event in ("call", "c_return") and code.co_filename.startswith(STATEFUL) and not swallowed:
            location = (Path(code.co_filename).name, frame.f_lineno, frame.f_lasti)
            seen[location] = None
            if location == wanted:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def through_python(function):
    """The profiler does not see calls through cffi."""

    def vulkan_call(*arguments):
        return function(*arguments)

    return vulkan_call


def use(sessions, seed):
    """Plan for exact and for symbolic sizes, replay, evict, and compute on tensors."""
    plain, with_break = sessions
    for count in (3, 4, 3, 1):
        answers(plain, count, seed)
    for _ in range(2):
        answers(plain, 3, seed, as_tensors=True)
    answers(with_break, 3, seed)
    answers(with_break, 2, seed)
    x = vkinfer.tensor(np.float32([seed, 2, 3]))
    x += x * 2
    assert vkinfer.jit(lambda x: x + 1)(x).tolist() == [3 * seed + 1, 7, 10]


@pytest.mark.parametrize("own_device", ["staged"], indirect=True)
def test_after_ctrl_c_anywhere_the_session_gives_right_answers(own_device, monkeypatch):
    models = embedder(), embedder(graph_break=True)
    monkeypatch.setattr(plan_cache, "MAX_BYTES", 4000)
    use([vkinfer.InferenceSession(model) for model in models], 0)
    for name, function in list(vars(vk).items()):
        if name.startswith("vk"):
            monkeypatch.setattr(vk, name, through_python(function))
    locations, interruptions = {}, 0
    sessions = [vkinfer.InferenceSession(model) for model in models]
    with interrupted_at(None, locations):
        use(sessions, 1)
    with ThreadPoolExecutor(1) as other_thread:
        for location in list(locations)[::STRIDE]:
            sessions = [vkinfer.InferenceSession(model) for model in models]
            try:
                with interrupted_at(location, {}):
                    use(sessions, 2)
            except KeyboardInterrupt:
                interruptions += 1
            try:
                # Another thread, since this one could enter any lock that it still held.
                other_thread.submit(use, sessions, 3).result(timeout=60)
            except Exception as error:  # noqa: BLE001
                pytest.fail(f"after Ctrl-C at {location}: {error!r}")
            assert gc.isenabled(), location
            assert vkinfer.arange(2).tolist() == [0, 1], location
    assert interruptions > 500 / STRIDE


SUBMITTING = """
import signal, sys
import numpy as np
import vkinfer
from tests.support.models import single_node
from vkinfer.runtime.execute import background

model, feeds = single_node("Neg", [np.float32([1, 2])])
signal.signal(signal.SIGINT, signal.default_int_handler)
background.MAX_PENDING = 1
shared, events, wanted, interrupted = vkinfer.InferenceSession(model), 0, 0, 0


def press(frame, event, argument):
    global events
    events += 1
    if events == wanted:
        signal.raise_signal(signal.SIGINT)


while events >= wanted:
    # Now and then a new session, whose first call starts its threads.
    events, wanted = 0, wanted + 1
    session = shared if wanted % 4 else vkinfer.InferenceSession(model)
    try:
        sys.setprofile(press)
        session.submit(None, feeds)
        session.submit(None, feeds)
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
        interrupted += 1
    assert session.submit(None, feeds).result(30)[0].tolist() == [-1, -2], wanted
print(interrupted)
"""


@pytest.mark.device
def test_after_ctrl_c_anywhere_in_submit_the_session_runs_and_python_exits():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", SUBMITTING], cwd=root, capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) > 100
