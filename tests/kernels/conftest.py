from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import PROFILES, make_engine
from vkinfer import ops
from vkinfer.runtime import Engine, TracedFunction


@pytest.fixture(params=PROFILES)
def engine(request, device):
    """An engine for each of the device profiles, which restrict the features and limits that kernels may use."""
    return make_engine(device, request.param)


@pytest.fixture(params=["float32", "float16"])
def either_precision(request, device):
    """An engine for each precision. Float16 uses cooperative matrices where the device has them."""
    return make_engine(device, half=request.param == "float16")


@pytest.fixture
def check_with_low_limits(device):
    """Compare a function of values on the device with its NumPy reference: exactly, unless given a tolerance.

    Kernels get Vulkan's minimum limits, and a grid so narrow that modest sizes need its second axis.
    """
    engine = Engine(device)
    traits = replace(device.traits, max_groups=(37, 65535, 65535), max_invocations=128, max_storage_buffers=4)
    engine.target = replace(engine.target, traits=traits)

    def compare(function, *arrays, tolerance=0):
        (actual,), _ = TracedFunction(engine, lambda values, _: ([function(*values)], None))(arrays)
        expected = function(*map(ops.constant, arrays)).numpy()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
        return actual

    return compare
