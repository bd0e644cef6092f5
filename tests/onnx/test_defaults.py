"""An attribute that is spelt out at its default loads, and means what leaving it out does."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, defs
from onnxruntime.capi._pybind_state import get_all_operator_schema

from tests.onnx.node_cases import node_cases
from tests.support.models import assert_same_outputs
from vkinfer.onnx.ir import registry
from vkinfer.onnx.ir.limits import NEWEST_OPSET
from vkinfer.onnx.reading.attributes import decode_attribute
from vkinfer.onnx.reference import run_reference

SYNONYMS = {
    ("GRU", "direction"): ("foward", "forward"),
    ("GridSample", "mode"): ("bilinear", "linear"),
    ("RNN", "activations"): (["Tanh", "Tanh"], None),
    ("RoiAlign", "coordinate_transformation_mode"): ("half_pixel", None),
}
"""A schema's default, and the lowering's own way to say it. The last test shows that they mean the same."""


def schema_defaults():
    """Every default of every version of an operator that has a lowering, by ONNX's schemas and by onnxruntime's."""
    for schema in [*defs.get_all_schemas_with_history(), *get_all_operator_schema()]:
        lowering = registry.find(schema.domain, schema.name, schema.since_version)
        for name, attribute in schema.attributes.items():
            default = AttributeProto.FromString(attribute._default_value)
            if lowering and default.type and schema.since_version <= NEWEST_OPSET:
                yield schema, lowering, name, decode_attribute(default, None)


def plain(value):
    """Return a value as an attribute would hold it."""
    return np.float32(value) if isinstance(value, float) else list(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize("domain", sorted({domain for domain, _ in registry.table()}))
def test_lowerings_have_the_defaults_of_their_schemas(domain):
    faults = set()
    for schema, lowering, name, default in schema_defaults():
        if schema.domain != domain or (lowering.open_attributes and name not in lowering.attributes):
            continue
        own = lowering.attributes[name].default if name in lowering.attributes else "refused"
        if plain(own) != plain(default) and SYNONYMS.get((schema.name, name)) != (default, own):
            faults.add(f"{schema.name}-{schema.since_version}: {name} is {own!r}, not {default!r}")
    assert not faults


def spelt_out(model):
    """Give the first node every default that it leaves out. Tell whether there were any."""
    node = model.graph.node[0]
    opset = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    given = {attribute.name for attribute in node.attribute}
    attributes = defs.get_schema(node.op_type, opset, node.domain).attributes
    defaults = [a.default_value for name, a in attributes.items() if a.default_value.type and name not in given]
    node.attribute.extend(defaults)
    return bool(defaults)


def test_node_tests_give_the_same_with_their_defaults_spelt_out():
    seen = set()
    for case in node_cases().values():
        if "expanded" in case.name or any(word in case.name for word in ("random", "bernoulli", "training_dropout")):
            continue
        model = onnx.load_model_from_string(case.model)
        kind = (model.graph.node[0].op_type, *(attribute.name for attribute in model.graph.node[0].attribute))
        if kind not in seen and spelt_out(model):
            seen.add(kind)
            feeds = {info.name: array for info, array in zip(model.graph.input, case.data_sets[0][0], strict=False)}
            assert_same_outputs(run_reference(model, feeds), run_reference(case.model, feeds), rtol=1e-6, atol=1e-7)
    assert len(seen) > 100
