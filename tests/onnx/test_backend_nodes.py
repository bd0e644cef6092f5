"""Every node test of the installed onnx package, through the NumPy reference and on the device."""

import pytest

from tests.onnx.node_cases import known_failure, node_cases
from tests.support.models import run_on_device
from vkinfer import UnsupportedError
from vkinfer.onnx.reference import run_reference


def expect_failure(request, reason):
    if reason:
        request.applymarker(pytest.mark.xfail(reason=reason, strict=not reason.endswith("by chance")))


@pytest.mark.parametrize("name", node_cases())
def test_reference(name, request):
    expect_failure(request, known_failure(name))
    node_cases()[name].check(run_reference)


@pytest.mark.parametrize("name", node_cases())
def test_device(name, request, device):
    expect_failure(request, known_failure(name, device.info.name))
    try:
        node_cases()[name].check(run_on_device)
    except UnsupportedError as error:
        if device.traits.float64 or "shaderFloat64" not in str(error):
            raise
        pytest.skip("float64 is refused by name on a device without it")
