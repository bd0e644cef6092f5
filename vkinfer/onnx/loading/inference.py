"""Fills in the types of outputs that a model does not declare, so that a session can describe them."""

import math
from dataclasses import replace

from onnx import GraphProto, ModelProto, helper, shape_inference

from vkinfer.onnx.ir.declarations import DeclaredType, declared_type

_LARGEST_SHAPE_TENSOR = 64


def inferred_outputs(model: ModelProto) -> dict[str, DeclaredType]:
    """Infer the types of outputs that lack an element type or a shape.

    ONNX's shape inference runs on a copy of the model without large weights, which it does not need.
    """
    declared = {info.name: declared_type(info.type) for info in model.graph.output}
    vague = {name for name, kind in declared.items() if not kind.element or (kind.shape is None and not kind.sequence)}
    if not vague:
        return {}
    outline = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    _copy_without_weights(model.graph, outline.graph)
    try:
        inferred = shape_inference.infer_shapes(outline).graph.output
    except (shape_inference.InferenceError, ValueError, RuntimeError, IndexError):
        return {}
    return {info.name: _without_made_up_names(declared_type(info.type)) for info in inferred if info.name in vague}


def _copy_without_weights(source: GraphProto, target: GraphProto) -> None:
    target.node.extend(source.node)
    target.input.extend(source.input)
    target.output.extend(source.output)
    inputs = {info.name for info in source.input}
    for tensor in source.initializer:
        if math.prod(tensor.dims) <= _LARGEST_SHAPE_TENSOR:
            target.initializer.append(tensor)
        elif tensor.name not in inputs:
            target.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _without_made_up_names(kind: DeclaredType) -> DeclaredType:
    if kind.shape is None:
        return kind
    return replace(kind, shape=tuple(None if str(size).startswith("unk__") else size for size in kind.shape))
