import gc

import pytest

from tests.gpu.support import private_device


@pytest.fixture(scope="session")
def native(device):
    return private_device(device)


@pytest.fixture(scope="session")
def staged(device):
    """Behaves as a discrete card does, with frames so small that the ring soon wraps."""
    return private_device(device, map_storage=False, poll=True, frame_bytes=4096)


@pytest.fixture(params=["native", "staged"])
def gpu(request, device):
    """A quiet device, once as it is and once as a discrete card."""
    opened = request.getfixturevalue(request.param)
    gc.collect()  # Exceptions that earlier tests caught hold buffers in cycles.
    opened.synchronize()
    return opened
