"""The test suite's own checks: a run must not pass if it had no device, or if it broke a rule of Vulkan."""

from pathlib import Path

import pytest

TESTS = """
import pytest

def test_pure(): pass

def test_with_fixture(device): pass

@pytest.mark.device
def test_with_marker(): pass
"""


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[2]))
    pytester.makeini("[pytest]\nmarkers = device")
    pytester.makeconftest((Path(__file__).parents[1] / "conftest.py").read_text())
    return pytester


def test_without_a_device_its_tests_are_deselected_or_else_fail(suite, monkeypatch):
    for variable in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(variable, str(suite.path / "no_driver.json"))
    suite.makepyfile(TESTS)
    suite.runpytest_subprocess().assert_outcomes(passed=1, deselected=2)
    result = suite.runpytest_subprocess("--device-tests")
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["*NoDeviceError*"])


@pytest.mark.device
def test_a_validation_message_fails_the_test_that_caused_it(suite):
    suite.makepyfile("""
        import vkinfer.gpu.debug

        pending = []
        vkinfer.gpu.debug.take_messages = lambda: [pending.pop()] if pending else []

        def test_hazard(device):
            pending.append("SYNC-HAZARD-READ-AFTER-WRITE")

        def test_clean(device): pass
    """)
    result = suite.runpytest_subprocess("--device-tests")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*teardown of test_hazard*", "*SYNC-HAZARD-READ-AFTER-WRITE*"])
