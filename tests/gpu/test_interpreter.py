"""The interpreter of `--interpret` finds the faults that a GPU shows only now and then."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, whole
from tests.support.interpreter import device as interpreted
from tests.support.kernel_choices import always
from vkinfer import ops
from vkinfer.kernels.matmul.tiled import TiledMatMul
from vkinfer.kernels.matmul.tiling import Tiling

CONTROL_BARRIER = 224


@pytest.fixture
def multiply(device):
    if not device.info.software:
        pytest.skip("the interpreter needs a device whose memory is all mapped")
    tuned, weights = always(Tiling(32, 64, 64, 1, 2, 1, coopmat_regs=True)), ops.constant(whole(128, 64))
    engine = make_engine(interpreted.InterpretedDevice.over(device), half=True, tuned=tuned)
    return lambda: check(engine, lambda x: ops.matmul(x, weights), whole(32, 128))


def test_it_runs_a_shader_that_needs_nvidias_fragments(multiply):
    assert np.any(multiply()[0])


def test_a_missing_barrier_is_a_race(multiply, monkeypatch):
    def without_barriers(*key):
        module = build(*key)
        for function in module.functions.values():
            for block in function.blocks.values():
                block[:] = [instruction for instruction in block if instruction[0] != CONTROL_BARRIER]
        return module

    build = interpreted.load_module.__wrapped__
    monkeypatch.setattr(interpreted, "load_module", without_barriers)
    with pytest.raises(AssertionError, match="two subgroups race"):
        multiply()


def test_a_load_past_a_binding_is_found(multiply, monkeypatch):
    def with_longer_rows(*arguments):
        launch = encode(*arguments)
        return replace(launch, params={**launch.params, "a_row_pitch": 256})

    encode = TiledMatMul.launch
    monkeypatch.setattr(TiledMatMul, "launch", with_longer_rows)
    with pytest.raises(AssertionError, match=r"is past the \d+ of binding 2"):
        multiply()
