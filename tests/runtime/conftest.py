import gc

import pytest

from tests.gpu.support import private_device
from tests.support.graphs import make_engine


@pytest.fixture(scope="session", params=["native", "staged"])
def quiet(request, device):
    """A device whose memory no other test uses: once as it is, and once treated as a discrete card."""
    return private_device(device, map_storage=request.param == "native")


@pytest.fixture
def engine(quiet):
    """An engine whose memory has to be freed by reference counts alone."""
    gc.collect()
    gc.disable()
    yield make_engine(quiet)
    gc.enable()
