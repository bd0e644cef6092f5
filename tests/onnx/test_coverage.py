"""The table of operators, and the list of node tests that fail."""

from pathlib import Path

import pytest
from onnx import defs

from tests.onnx.node_cases import known_failures, node_cases
from vkinfer.onnx import coverage
from vkinfer.onnx.interpreting.functions import standard_function
from vkinfer.onnx.ir import registry
from vkinfer.onnx.ir.limits import NEWEST_OPSET

pytestmark = pytest.mark.skipif(
    defs.onnx_opset_version() != NEWEST_OPSET, reason="the installed onnx package defines other operators"
)


def standard_versions():
    """Every version of a standard operator, with the first opset that means it."""
    return [(schema, schema.since_version) for schema in defs.get_all_schemas_with_history() if not schema.domain]


def test_the_manual_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text(encoding="utf-8") == coverage.render(), "python -m vkinfer.onnx.coverage > docs/operators.md"


def test_every_version_of_every_standard_operator_runs():
    missing = [
        f"{schema.name}-{opset}"
        for schema, opset in standard_versions()
        if not (registry.find("", schema.name, opset) or standard_function("", schema.name, opset))
    ]
    assert not missing


def test_lowerings_take_all_the_inputs_and_attributes_of_their_operators():
    faults = []
    for schema, opset in standard_versions():
        if lowering := registry.find("", schema.name, opset):
            if not lowering.open_attributes:
                missing = schema.attributes.keys() - lowering.attributes - {"consumed_inputs"}
                faults += [f"{schema.name}-{opset}: {name}" for name in missing]
            for position, formal in enumerate(schema.inputs):
                parameter = lowering.parameter(position)
                if not parameter or (
                    formal.option == formal.option.Optional and not registry.may_be_omitted(parameter)
                ):
                    faults.append(f"{schema.name}-{opset}: {formal.name}")
    assert not faults


def test_known_failures_name_real_tests():
    assert known_failures().keys() <= node_cases().keys()
