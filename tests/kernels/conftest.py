import pytest

from tests.support.graphs import PROFILES, make_engine


@pytest.fixture(params=PROFILES)
def engine(request, device):
    """An engine for each profile of traits."""
    return make_engine(device, request.param)


@pytest.fixture(params=["float32", "float16"])
def either_precision(request, device):
    """An engine for each precision. Float16 uses matrix units where the device has them."""
    return make_engine(device, half=request.param == "float16")
