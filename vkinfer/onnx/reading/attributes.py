"""Decoding of attributes, and of the references to them inside function bodies."""

from collections.abc import Callable, Mapping
from typing import Any

from onnx import AttributeProto, NodeProto

from vkinfer.core.errors import ModelError
from vkinfer.core.graph import weight
from vkinfer.onnx.ir.declarations import declared_type
from vkinfer.onnx.reading.external import ExternalData
from vkinfer.onnx.reading.tensors import decode_sparse, decode_strings, decode_weight

_DECODERS: dict[int, Callable[[AttributeProto, ExternalData], Any]] = {
    AttributeProto.FLOAT: lambda attribute, _: attribute.f,
    AttributeProto.INT: lambda attribute, _: attribute.i,
    AttributeProto.STRING: lambda attribute, _: decode_strings([attribute.s])[0],
    AttributeProto.FLOATS: lambda attribute, _: list(attribute.floats),
    AttributeProto.INTS: lambda attribute, _: list(attribute.ints),
    AttributeProto.STRINGS: lambda attribute, _: decode_strings(attribute.strings),
    AttributeProto.TENSOR: lambda attribute, external: decode_weight(attribute.t, external),
    AttributeProto.TENSORS: lambda attribute, external: [decode_weight(t, external) for t in attribute.tensors],
    AttributeProto.SPARSE_TENSOR: lambda attribute, external: weight(decode_sparse(attribute.sparse_tensor, external)),
    AttributeProto.TYPE_PROTO: lambda attribute, _: declared_type(attribute.tp),
}


def decode_attribute(attribute: AttributeProto, external: ExternalData) -> Any:
    """Return the value of an attribute that is not a graph."""
    if attribute.type not in _DECODERS:
        raise ModelError(f"attribute {attribute.name} has no usable type")
    return _DECODERS[attribute.type](attribute, external)


def substitute(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> None:
    """Replace attribute references in `node` and its subgraphs by the caller's attributes. Drop those not given."""
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
        elif attribute.type == AttributeProto.GRAPH:
            for inner in attribute.g.node:
                substitute(inner, arguments)
