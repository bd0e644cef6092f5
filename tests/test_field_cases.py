"""Small graphs that stand for the faults which users of other GPU runtimes met."""

import runpy
from pathlib import Path

import pytest

import vkinfer

SOURCE = Path(__file__).resolve().parents[2] / "shared" / "cases" / "field_cases.py"
if not SOURCE.is_file():
    pytest.skip("needs the field cases in ../shared, beside the checkout", allow_module_level=True)
FIELD = runpy.run_path(str(SOURCE))


@pytest.mark.device
@pytest.mark.parametrize("build", FIELD["CASES"], ids=lambda build: build.__name__)
def test_field_case(build):
    FIELD["check"](vkinfer, build())
