"""Which versions of the operators a model means."""

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, OperatorSetIdProto, defs, helper, version_converter

from vkinfer.core.errors import ModelError, UnsupportedError
from vkinfer.onnx.limits import NEWEST_OPSET, OLDEST_OPSET

_FIRST_IR_WITH_OPSETS = 3


def canonical_domain(domain: str) -> str:
    """Return "" for both names of the standard domain."""
    return "" if domain == "ai.onnx" else domain


def imported_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the version of each domain."""
    opsets = {canonical_domain(entry.domain): entry.version for entry in imports}
    newest = max(NEWEST_OPSET, defs.onnx_opset_version())
    if opsets.get("", 1) > newest:
        raise UnsupportedError(
            f"opset {opsets['']} is newer than {newest}; export for an older one, or upgrade vkinfer"
        )
    if opsets.get("", 1) < 1:
        raise ModelError(f"opset {opsets['']} does not exist")
    return opsets


def upgraded(model: ModelProto) -> ModelProto:
    """Return `model`, or a converted copy if its opset is older than the lowerings cover."""
    if not model.opset_import and 0 < model.ir_version < _FIRST_IR_WITH_OPSETS:
        original, model = model, ModelProto()
        model.CopyFrom(original)
        model.opset_import.add(domain="", version=1)
    opset = imported_opsets(model.opset_import).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    try:
        converted = version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise UnsupportedError(
            f"the model has opset {opset}, and ONNX's version converter cannot raise it to {OLDEST_OPSET}: {error}"
        ) from error
    _align_slopes(converted.graph)
    return converted


def _align_slopes(graph: GraphProto) -> None:
    """Before opset 7, a vector of PRelu's slopes had one for each channel. The converter leaves it on the last axis."""
    ranks = {
        info.name: len(info.type.tensor_type.shape.dim) for info in (*graph.input, *graph.value_info, *graph.output)
    }
    ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "PRelu" or len(node.input) != 2 or not node.output:
            continue
        rank, slope_rank = (ranks.get(name, 0) for name in node.input)
        if slope_rank == 1 and rank > 2:
            slope, node.input[1] = node.input[1], f"{node.output[0]}/slope by channel"
            graph.node.insert(
                position, helper.make_node("Unsqueeze", [slope], [node.input[1]], axes=range(1, rank - 1))
            )
