"""`submit` and `arun`, which keep several frames in flight."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import vkinfer
from tests.dropin.support import MODEL, W, X
from tests.gpu.support import private_device
from tests.support.models import assert_same_outputs, make_model, single_node, value_info
from vkinfer.gpu import Submission
from vkinfer.runtime.execute.background import MAX_IN_FLIGHT, MAX_PENDING

pytestmark = pytest.mark.device
PATIENCE = 60


@pytest.fixture(scope="module", params=["native", "staged"])
def quiet(request, device):
    return private_device(device, map_storage=request.param == "native")


@pytest.fixture
def session(quiet, monkeypatch):
    monkeypatch.setattr(vkinfer.gpu, "start_opening", lambda _: lambda: quiet)
    with vkinfer.InferenceSession(MODEL) as opened:
        yield opened


@pytest.fixture
def gate(session, monkeypatch):
    """Until it is set, no result arrives, as if the device were slow."""
    opened, wait = threading.Event(), Submission.wait

    def delayed(work):
        if threading.current_thread().name.startswith("vkinfer-finish"):
            assert opened.wait(PATIENCE)
        wait(work)

    monkeypatch.setattr(Submission, "wait", delayed)
    yield opened
    opened.set()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def check(outputs, x):
    assert_same_outputs(outputs, [x + W, -x], rtol=0, atol=0)


def test_feeds_may_change_straight_after_the_call(session):
    sizes = [5] * 30 + [0, 1, 30_000, 30_000, 7, 9, 11, 2, 30_000, 5]
    futures = []
    for number, rows in enumerate(sizes):
        feeds = {"x": np.full((rows, 3), number, np.float32)}
        futures.append(session.submit(None, feeds))
        feeds.pop("x")[...] = np.nan
    for number, (rows, future) in enumerate(zip(sizes, futures, strict=True)):
        check(future.result(PATIENCE), np.full((rows, 3), number, np.float32))


def test_tensors_may_change_straight_after_the_call():
    session, tensor, futures = vkinfer.InferenceSession(MODEL), vkinfer.tensor(X), []
    for _ in range(12):
        futures.append(session.submit(None, {"x": tensor}))
        tensor += 1
    tensor.dispose()
    for number, future in enumerate(futures):
        check(future.result(PATIENCE), X + number)


def test_a_bounded_number_of_frames_reach_the_device_before_any_is_read(session, quiet, gate):
    session.run(None, {"x": X})  # It uploads the weights.
    uploads = quiet.stats.uploads
    start = uploads.count
    futures = [session.submit(None, {"x": X + number}) for number in range(MAX_PENDING)]
    eventually(lambda: uploads.count - start == MAX_IN_FLIGHT > 1)
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(session.submit, None, {"x": X + MAX_PENDING})
        time.sleep(0.1)
        assert not late.done()
        assert not any(future.done() for future in futures)
        assert uploads.count - start == MAX_IN_FLIGHT
        gate.set()
        futures.append(late.result(PATIENCE))
    for number, future in enumerate(futures):
        check(future.result(PATIENCE), X + number)


def test_waiting_runs_can_be_cancelled_or_terminated(session, gate):
    options = vkinfer.RunOptions()
    futures = [session.submit(None, {"x": X}) for _ in range(MAX_IN_FLIGHT)]
    cancelled, stopped, last = (session.submit(None, {"x": X}, given) for given in (None, options, None))
    eventually(futures[-1].running)
    assert cancelled.cancel()
    assert not futures[0].cancel()
    options.terminate = True
    gate.set()
    assert "terminate" in str(stopped.exception(PATIENCE))
    for future in [*futures, last]:
        check(future.result(PATIENCE), X)


def test_errors_arrive_through_the_future_and_spoil_no_other_run():
    session = vkinfer.InferenceSession(make_model([make_node("Add", ["a", "b"], ["y"], "add")], {"a": X, "b": X}))
    feeds = [{"a": X}, {"a": X, "b": X.T}, None, {"a": X, "b": X}] * (MAX_PENDING + 1)
    futures = [session.submit(None, each) for each in feeds]
    for start in range(0, len(futures), 4):
        missing, unfit, nothing, good = futures[start : start + 4]
        assert type(missing.exception(PATIENCE)) is type(nothing.exception(PATIENCE)) is vkinfer.InputError
        assert isinstance(unfit.exception(PATIENCE), vkinfer.ShapeError)
        assert_same_outputs(good.result(PATIENCE), [X + X])


def test_a_device_that_times_out_fails_the_futures_and_takes_more(session, monkeypatch):
    wait = Submission.wait

    def late(work):
        if threading.current_thread().name.startswith("vkinfer-finish"):
            raise vkinfer.DeviceTimeoutError("late")
        wait(work)

    with monkeypatch.context() as patch:
        patch.setattr(Submission, "wait", late)
        futures = [session.submit(None, {"x": X}) for _ in range(2 * MAX_PENDING)]
        assert {type(future.exception(PATIENCE)) for future in futures} == {vkinfer.DeviceTimeoutError}
    check(session.submit(None, {"x": -X}).result(PATIENCE), -X)


def test_an_out_of_range_index_fails_its_own_run_only():
    proto, _ = single_node("Gather", [W, np.int64([0])], constants=[0])
    session = vkinfer.InferenceSession(proto)
    futures = {index: session.submit(None, {"x1": np.int64([index])}) for index in (0, 7, 1, 2, -9, 8, -1, -2)}
    for index, future in futures.items():
        if abs(index) < 3:
            assert_same_outputs(future.result(PATIENCE), [W[[index]]])
        else:
            assert f"index {index} " in str(future.exception(PATIENCE))


def test_every_kind_of_output_arrives():
    nodes = [
        make_node("NonZero", ["x"], ["found"]),
        make_node("SplitToSequence", ["x"], ["rows"]),
        make_node("StringConcat", ["t", "t"], ["tt"]),
        make_node("Shape", ["x"], ["shape"]),
        make_node("Transpose", ["x"], ["turned"]),
        make_node("Cast", ["x"], ["flags"], to=9),
    ]
    text = np.array(["é"], object)
    outputs = ["found", value_info("rows", [X]), "tt", "shape", "turned", "flags", "x"]
    session = vkinfer.InferenceSession(make_model(nodes, {"x": X, "t": text}, outputs))
    calls = [(None, {"x": x, "t": text}) for x in (X, X * 0, np.maximum(X, 0))] + [(["tt"], {"x": X, "t": text})]
    for call, future in [(call, session.submit(*call)) for call in calls]:
        assert_same_outputs(future.result(PATIENCE), session.run(*call))


def test_threads_may_submit_and_run_at_once(session):
    def work(number):
        x = np.full((2 + number % 2, 3), number, np.float32)
        check(session.submit(None, {"x": x}).result(PATIENCE) if number % 3 else session.run(None, {"x": x}), x)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(200)))


def test_closing_finishes_the_work_and_frees_its_memory(session, quiet, gate):
    vkinfer.runtime.DeviceArray.upload(quiet, X).numpy()  # The device keeps the staging memory that this takes.
    gc.collect()
    before = quiet.memory_in_use().live_bytes
    x = np.ones((100_000, 3), np.float32)
    futures = [session.submit(None, {"x": x}) for _ in range(MAX_PENDING)]
    threading.Timer(0.1, gate.set).start()
    session.close()
    for future in futures:
        check(future.result(0), x)
    assert "closed" in str(session.submit(None, {"x": X}).exception(0))
    assert quiet.memory_in_use().live_bytes <= before


def test_a_callback_may_submit_and_close(session, gate):
    later = []

    def callback(_):
        later.extend(session.submit(None, {"x": X}) for _ in range(2 * MAX_PENDING))
        session.close()

    first = session.submit(None, {"x": X})
    first.add_done_callback(callback)
    gate.set()
    eventually(lambda: len(later) == 2 * MAX_PENDING)
    errors = [future.exception(PATIENCE) for future in later]
    assert "closed" in str(errors[-1])
    for future, error in zip(later, errors, strict=True):
        if error is None:
            check(future.result(), X)


def test_a_dropped_session_finishes_and_leaves_no_thread():
    threads = set(threading.enumerate())
    session = vkinfer.InferenceSession(MODEL)
    future, alive = session.submit(None, {"x": X}), weakref.ref(session)
    del session
    check(future.result(PATIENCE), X)
    eventually(lambda: alive() is None)
    eventually(lambda: not [t for t in set(threading.enumerate()) - threads if t.name.startswith("vkinfer-launch")])


def test_the_event_loop_runs_on_while_the_device_is_busy(session, gate):
    async def main():
        x, tasks = X.copy(), []
        for _ in range(3 * MAX_PENDING):
            tasks.append(asyncio.create_task(session.arun(None, {"x": x})))
            x += 1
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(session.arun(None, {"x": X}), 0.05)
        assert not any(task.done() for task in tasks)
        tasks[0].cancel()
        gate.set()
        for number, outputs in enumerate(await asyncio.gather(*tasks[1:]), 1):
            check(outputs, X + number)
        with pytest.raises(vkinfer.InputError, match="no feed"):
            await session.arun(None, {})

    asyncio.run(main())


def test_exit_finishes_the_work_and_a_forked_child_gets_an_error(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    program = (
        "import os, sys, vkinfer\n"
        "session, feeds = vkinfer.InferenceSession(sys.argv[1]), {'x': [[1, 2, 3]]}\n"
        "session.submit(None, feeds).result()\n"
        "if hasattr(os, 'fork'):\n"
        "    if not os.fork():\n"
        "        os._exit(0 if isinstance(session.submit(None, feeds).exception(5), vkinfer.DeviceError) else 1)\n"
        "    assert os.wait()[1] == 0\n"
        "for n in range(1, 7):\n"
        "    session.run_async(None, {'x': [[-n] * 3] * n}, lambda y, _, e: os.write(1, b'%d ' % y[1][0, 0]), None)\n"
    )
    command = [sys.executable, "-c", program, tmp_path / "model.onnx"]
    result = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert sorted(result.stdout.split()) == list("123456")
