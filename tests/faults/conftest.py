import pytest

from tests.gpu.support import private_device
from vkinfer.gpu.discovery import selection
from vkinfer.tensors import execution


@pytest.fixture(params=["native", "staged"])
def own_device(request, device, monkeypatch):
    """Sessions and tensors get a device that no other test uses: as it is, or treated as a discrete card."""
    opened = private_device(device, map_storage=request.param == "native", frame_bytes=1 << 16)
    monkeypatch.setitem(selection._opened, device.info.index, opened)
    monkeypatch.setattr(execution, "_devices", {})
    return opened
