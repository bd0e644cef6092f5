"""Operators that ONNX defines by a function body, and how a body is called."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from vkinfer.core.dtypes import DType
from vkinfer.core.errors import ModelError, UnsupportedError
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape
from vkinfer.onnx.interpreting.interpreter import Subgraph
from vkinfer.onnx.ir.dtypes import to_onnx
from vkinfer.onnx.ir.graph import Graph

_Signature = tuple[tuple[DType, Shape] | None, ...]
_Converter = Callable[[FunctionProto, NodeProto, Mapping[str, AttributeProto]], Graph]
_BODIES_KEPT = 16


@dataclass(frozen=True)
class StandardFunction:
    """The function body of a standard operator.

    A `dependent` body (context-dependent, in ONNX's terms) can only be built once the types of the inputs are known.
    """

    schema: Any  # An OpSchema, whose type stubs lack the methods for functions.
    version: int
    dependent: bool

    @property
    def defaults(self) -> dict[str, AttributeProto]:
        """The default values of the attributes that a node may omit."""
        return {name: entry.default_value for name, entry in self.schema.attributes.items() if entry.default_value.type}

    def body(self, node: bytes = b"", signature: _Signature = ()) -> FunctionProto:
        """Return the body. A dependent function builds it for this serialised node and these input types."""
        if not self.dependent:
            return cast(
                FunctionProto, FunctionProto.FromString(self.schema.get_function_with_opset_version(self.version))
            )
        types = [
            helper.make_tensor_type_proto(to_onnx(entry[0]), entry[1]) if entry else TypeProto() for entry in signature
        ]
        body = self.schema.get_context_dependent_function_with_opset_version(
            self.version, node, [proto.SerializeToString() for proto in types]
        )
        if not body:
            raise UnsupportedError("ONNX defines no function body for these inputs and attributes")
        return cast(FunctionProto, FunctionProto.FromString(body))


@functools.lru_cache(maxsize=1024)
def standard_function(domain: str, op_type: str, opset: int) -> StandardFunction | None:
    """Return the function that defines an operator at `opset`, if there is one."""
    if not defs.has(op_type, opset, domain):
        return None
    schema: Any = defs.get_schema(op_type, opset, domain)
    dependent = not schema.function_opset_versions
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    if not versions:
        return None
    # Each body imports its own opset, so a body that was written for a later opset computes the same result.
    return StandardFunction(schema, max((v for v in versions if v <= opset), default=min(versions)), dependent)


def call_function(*inputs: Value | None, body: Subgraph) -> tuple[Value, ...]:
    """Call a function body. Trailing inputs that the node omits are passed as None."""
    return body(*inputs, *[None] * (len(body.graph.inputs) - len(inputs)))


def dependent_call(
    function: StandardFunction, node: NodeProto, convert: _Converter
) -> Callable[..., tuple[Value, ...]]:
    """Return a lowering for `node` that builds its body from the inputs that it is called with."""
    serialised = node.SerializeToString()  # A reference to the proto itself would keep the whole model in memory.

    @functools.lru_cache(maxsize=_BODIES_KEPT)
    def build(signature: _Signature) -> Graph:
        return convert(function.body(serialised, signature), NodeProto.FromString(serialised), function.defaults)

    def call(*inputs: Value | None, **subgraphs: Subgraph) -> tuple[Value, ...]:
        graph = build(tuple(None if value is None else (value.dtype, value.shape) for value in inputs))
        captured = {name: item for subgraph in subgraphs.values() for name, item in subgraph.captured.items()}
        return call_function(*inputs, body=Subgraph(graph, captured))

    return call


def check_inputs(schema: defs.OpSchema, node: NodeProto) -> None:
    """Refuse a node that lacks a required input or attribute. Not all of ONNX's C++ body builders check for that."""
    for position, formal in enumerate(schema.inputs):
        if formal.option == formal.option.Single and not (position < len(node.input) and node.input[position]):
            raise ModelError(f"input {formal.name} is required")
    given = {attribute.name for attribute in node.attribute}
    for name, formal_attribute in schema.attributes.items():
        if formal_attribute.required and name not in given:
            raise ModelError(f"attribute {name} is required")
