import pytest

from tests.support.models import run_on_device
from vkinfer.onnx.reference import run_reference


@pytest.fixture(params=["reference", pytest.param("device", marks=pytest.mark.device)])
def run(request):
    """A function from a model and feeds to outputs. A test that takes it runs on the reference and on the device."""
    return run_reference if request.param == "reference" else run_on_device
