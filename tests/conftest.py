"""Options, fixtures and checks that apply to every test."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise importing onnxruntime reports to its maker.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("VKINFER_CALIBRATION", "manual")  # One that ended halfway through would change the kernels.

pytest_plugins = ["pytester"]

SLOW_FOLDERS = [Path(__file__).with_name(name) for name in ("kernels", "models")]
"""A software driver takes minutes to compile every configuration of the kernels, and to run real models."""
LIBRARIES = Path(__file__).with_name("libraries")

settings.register_profile(
    "vkinfer", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("vkinfer")


def pytest_addoption(parser):
    parser.addoption("--device-tests", action="store_true", help="also run the tests that need a Vulkan device")
    parser.addoption("--interpret", action="store_true", help="interpret the shaders that an H200 would run")
    parser.addoption("--libraries", action="store_true", help="run only the tests of libraries, which install them")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:(?is).*software:vkinfer.core.errors.PerformanceWarning")
    if "VKINFER_CACHE_DIR" not in os.environ:
        directory = tempfile.TemporaryDirectory(prefix="vkinfer-cache-", ignore_cleanup_errors=True)
        os.environ["VKINFER_CACHE_DIR"] = directory.name
        config.add_cleanup(directory.cleanup)


@pytest.hookimpl(tryfirst=True)  # So that `-m device` sees the marks added here.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(map(item.path.is_relative_to, SLOW_FOLDERS)):
            item.add_marker(pytest.mark.slow)
        if "device" in getattr(item, "fixturenames", ()) and not _is_parameter(item, "device"):
            item.add_marker(pytest.mark.device)
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item, config)])
    items[:] = [item for item in items if _is_selected(item, config)]


def _is_selected(item, config):
    if item.path.is_relative_to(LIBRARIES) or config.getoption("--libraries"):
        return item.path.is_relative_to(LIBRARIES) and config.getoption("--libraries")
    return config.getoption("--device-tests") or not item.get_closest_marker("device")


def _is_parameter(item, name):
    return hasattr(item, "callspec") and name in item.callspec.params


@pytest.fixture(scope="session")
def device(request):
    """The default device. Having none is a failure: a skip would let a run that tested nothing pass."""
    import vkinfer.gpu

    if request.config.getoption("--interpret"):
        from tests.support.interpreter.device import InterpretedDevice

        return InterpretedDevice.over(vkinfer.gpu.open_device())
    return vkinfer.gpu.open_device()


@pytest.fixture(autouse=True)
def _no_validation_messages(request):
    """Fail a device test that has no device, or that causes a validation message (with VKINFER_VALIDATE=1)."""
    if request.node.get_closest_marker("device") is None:
        yield
        return
    from vkinfer.gpu.debug import take_messages

    request.getfixturevalue("device")
    yield
    if messages := take_messages():
        pytest.fail("The validation layer reported:\n" + "\n".join(map(str, messages)), pytrace=False)


@pytest.fixture(scope="session")
def shared():
    """The directory of outside models and data that lies beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("needs outside test data in ../shared, beside the checkout")
    return path
