"""The device writes large results straight into the caller's arrays, and no later run changes those."""

import os

import numpy as np
import pytest

from tests.gpu.support import private_device
from tests.support.graphs import make_engine, traced
from vkinfer import ops
from vkinfer.runtime.execute import results

SIZE = results.LARGE_BYTES // 4 + 3


@pytest.fixture(scope="module")
def card(device):
    if not device.writes_host_memory:
        pytest.skip("the device cannot write the host's own memory")
    return private_device(device, map_storage=False)


@pytest.fixture
def run(card):
    function = traced(make_engine(card), lambda x: (x + 1, ops.slice_axis(x, 0, 0, 3) + 2, x + 3))
    for _ in range(results.RUNS_BEFORE_ZERO_COPY):
        function(filled(0))
    return lambda number: function(filled(number))


def filled(number):
    return np.full(SIZE, number, np.float32)


def test_results_that_are_kept_never_change(run):
    kept = [run(number) for number in range(6)]
    assert [outputs[0].flags.owndata for outputs in kept] == [False] * results.MAX_ZERO_COPY_BUFFERS + [True] * 4
    for number, outputs in enumerate(kept):
        assert [np.unique(output).tolist() for output in outputs] == [[number + 1], [number + 2], [number + 3]]


def test_memory_is_used_again_only_when_no_view_of_it_is_left(run):
    part = run(1)[2][5:9].view(np.int32).view(np.float32)
    addresses = {run(number)[0].ctypes.data for number in range(4)}
    assert len(addresses) == 1
    assert part.tolist() == [4] * 4


def test_a_result_is_writable_and_outlives_its_engine(card):
    card.synchronize()
    before = card.memory_in_use().buffers
    function = traced(make_engine(card), lambda x: x + 1)
    (*_, (result,)) = (function(filled(number)) for number in range(4))
    del function
    card.synchronize()
    assert card.memory_in_use().buffers <= before + 1  # the staging ring
    result += 1
    assert not result.flags.owndata
    assert np.unique(result).tolist() == [5]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_its_own_copy(run):
    result = run(1)[0]
    child = os.fork()
    if child == 0:
        right = (result == 2).all()
        result[:] = 0
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (result == 2).all()
    result[:] = 0
    del result
    assert (run(7)[0] == 8).all()
