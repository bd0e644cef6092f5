"""Many threads, and long use."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkinfer
from benchmarks import soak
from tests.faults.support import answers, embedded, embedder, ids_of
from vkinfer.runtime.execute import recording_cache
from vkinfer.runtime.plans import plan_cache

THREADS = 8


def together(work):
    """Start all threads at once, and make Python switch between them as often as it can."""
    start, usual = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda number: (start.wait(), work(number)), range(THREADS)))
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("shared", [True, False], ids=["one session", "separate sessions"])
def test_eight_threads_get_right_answers_as_shapes_change(own_device, shared):
    source = soak.model()
    common = vkinfer.InferenceSession(source)

    def work(thread):
        session, generator = common if shared else vkinfer.InferenceSession(source), np.random.default_rng(thread)
        for number in range(30):
            soak.run_once(session, (number + thread) % 8, generator)

    together(work)


def test_eight_threads_share_tensors_while_memory_is_trimmed(own_device):
    session, ids = vkinfer.InferenceSession(embedder()), ids_of(40)
    common, scale = vkinfer.tensor(ids), vkinfer.jit(lambda x, factor: x * factor)

    def work(thread):
        total = vkinfer.zeros(24)
        for count in range(2, 12):
            (rows,) = session.run(None, {"ids": common[:count]}, as_tensors=True)
            total += scale(rows, vkinfer.tensor(np.float32(thread))).sum(0)
            if count % THREADS == thread:
                vkinfer.memory()
        expected = sum(embedded(ids[:count]).sum(0) for count in range(2, 12)) * thread
        np.testing.assert_array_equal(total.numpy(), expected)

    together(work)


def test_closing_a_session_under_running_threads_ends_them_with_an_error_and_frees_it(own_device):
    answers(vkinfer.InferenceSession(embedder()), 3)
    before, session = own_device.memory_in_use().storage_bytes, vkinfer.InferenceSession(embedder())

    def work(thread):
        with pytest.raises(vkinfer.Error, match="closed"):
            for number in itertools.count():
                answers(session, 2 + number % 5, thread)
                if number == 5:
                    session.close()

    together(work)
    assert own_device.memory_in_use().storage_bytes == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("opens", [False, True], ids=["runs", "sessions"])
@pytest.mark.parametrize("own_device", ["staged"], indirect=True)
def test_long_use_leaves_no_buffer_handle_or_object_behind(own_device, monkeypatch, opens):
    # So that the caches are full at once, and evict all the time.
    monkeypatch.setattr(plan_cache, "MAX_BYTES", 1)
    monkeypatch.setattr(recording_cache, "MAX_CAPACITY", 1)
    source = soak.model()
    session, rounds = vkinfer.InferenceSession(source), []
    with soak.counting_handles() as calls:
        for _ in range(4):
            generator = np.random.default_rng(0)
            for number in range(16):
                if opens:
                    session = vkinfer.InferenceSession(source)
                soak.run_once(session, number % 8, generator)
                if opens and number % 2:
                    session.close()
            rounds.append(soak.counts(calls))
    settled, last = rounds[1], rounds[3]
    for name in ("buffers", "handles", "files"):
        assert last[name] <= settled[name] + 3, name  # The number of pooled fences depends on timing.
    assert last["objects"] <= settled["objects"] + 30
