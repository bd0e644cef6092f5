"""The types that a graph declares for its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnx import TensorProto, TypeProto

from vkinfer.onnx.ir.dtypes import from_onnx, type_name

if TYPE_CHECKING:
    from vkinfer.core.dtypes import DType

Dimension = int | str | None
"""A fixed size, the name of a free size, or None if the model says nothing."""


@dataclass(frozen=True)
class DeclaredType:
    """A tensor, a sequence of tensors, or an optional of either. `element` and `shape` describe the tensors."""

    text: str
    element: int = TensorProto.UNDEFINED
    shape: tuple[Dimension, ...] | None = None
    sequence: bool = False
    optional: bool = False
    supported: bool = True

    @property
    def dtype(self) -> DType | None:
        """The element type, if it is declared."""
        return from_onnx(self.element) if self.element else None


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a model, described in onnxruntime's terms."""

    name: str
    type: str
    shape: list[Dimension] = field(hash=False)

    @classmethod
    def describe(cls, name: str, declared: DeclaredType) -> NodeArg:
        """Describe a declaration. A sequence, and a tensor of unknown rank, have the shape `[]`."""
        return cls(name, declared.text, [] if declared.sequence else list(declared.shape or ()))


def declared_type(proto: TypeProto) -> DeclaredType:
    """Convert a `TypeProto`."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type", None):
        tensor = proto.sparse_tensor_type if kind == "sparse_tensor_type" else proto.tensor_type
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        text = f"tensor({type_name(tensor.elem_type)})"
        return DeclaredType(text, tensor.elem_type, sizes if tensor.HasField("shape") else None)
    if kind == "sequence_type":
        inner = declared_type(proto.sequence_type.elem_type)
        plain = inner.supported and not (inner.sequence or inner.optional)
        return DeclaredType(f"seq({inner.text})", inner.element, inner.shape, sequence=True, supported=plain)
    if kind == "optional_type":
        inner = declared_type(proto.optional_type.elem_type)
        text = f"optional({inner.text})"
        return DeclaredType(text, inner.element, inner.shape, inner.sequence, optional=True, supported=inner.supported)
    if kind == "map_type":
        text = f"map({type_name(proto.map_type.key_type)},{declared_type(proto.map_type.value_type).text})"
        return DeclaredType(text, supported=False)
    return DeclaredType("opaque", supported=False)
