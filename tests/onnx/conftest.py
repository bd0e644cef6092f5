import numpy as np
import pytest

from tests.support.models import run_on_device
from tests.support.numbers import skip_without_float64
from vkinfer.onnx.reference import run_reference


@pytest.fixture(params=["reference", pytest.param("device", marks=pytest.mark.device)])
def run(request):
    """A function from a model and feeds to outputs. A test that takes it runs on the reference and on the device."""
    if request.param == "reference":
        return run_reference
    if request.node.get_closest_marker("float64"):
        skip_without_float64(request.getfixturevalue("device"), np.float64)
    return run_on_device
