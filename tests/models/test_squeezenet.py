"""SqueezeNet 1.1: many small kernels and concatenations, once and a thousand times."""

import ctypes
import gc
import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import vkinfer
from tests.models.compare import PRECISIONS, TOLERANCE, assert_close, reference_session
from tests.models.networks import squeezenet, squeezenet_weights

pytestmark = pytest.mark.device

SETTLING_RUNS = 50
PR_SET_THP_DISABLE = 41


@pytest.fixture(scope="module")
def model():
    return squeezenet(squeezenet_weights())


@pytest.fixture
def _no_huge_pages():
    """Linux merges pages into huge ones in the background, which adds megabytes to even an idle process's memory."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    yield
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


def noise(shape, seed=0):
    return {"image": np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)}


def resident_set_bytes():
    """The process's memory, the driver's included. Linux only: elsewhere tracemalloc's count must do."""
    statistics = Path("/proc/self/statm")
    return int(statistics.read_text().split()[1]) * mmap.PAGESIZE if statistics.exists() else 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_squeezenet_matches_onnxruntime(model, precision):
    session, reference = vkinfer.InferenceSession(model, precision=precision), reference_session(model)
    for shape in [(1, 3, 224, 224), (3, 3, 70, 53)]:
        assert_close(session.run(None, noise(shape)), reference.run(None, noise(shape)), TOLERANCE[precision])


@pytest.mark.usefixtures("_no_huge_pages")
def test_a_thousand_runs_give_identical_results_in_flat_memory(model, device):
    session, reference = vkinfer.InferenceSession(model), reference_session(model)
    # Two inputs take turns, so that a stale result cannot pass.
    feeds = [noise((1, 3, 40, 40), seed) for seed in range(2)]
    first = [session.run(None, feed)[0] for feed in feeds]
    assert_close(first, [reference.run(None, feed)[0] for feed in feeds])

    def run(times):
        for index in range(times):
            assert np.array_equal(session.run(None, feeds[index % 2])[0], first[index % 2]), f"run {index} differs"
        gc.collect()

    run(SETTLING_RUNS)
    device_before, host_before = device.memory_in_use(), resident_set_bytes()
    assert device_before.live_bytes > 4_000_000, "the weights alone take 4.9 MB of this device"
    tracemalloc.start()
    try:
        run(1000)
        python_growth, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert device.memory_in_use() == device_before
    assert python_growth < 32_000  # less than one small object a run
    assert resident_set_bytes() - host_before < 3_000_000  # less than one output a run
