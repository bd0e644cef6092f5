"""Finds the opset version that a model or a function imports for each domain."""

from collections.abc import Iterable

from onnx import ModelProto, OperatorSetIdProto, defs

from vkinfer.core.errors import ModelError, UnsupportedError
from vkinfer.onnx.ir.limits import NEWEST_OPSET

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


def model_opsets(model: ModelProto) -> dict[str, int]:
    """Return the version of each domain for the model's graph. The first versions of the format imply opset 1."""
    if not model.opset_import and 0 < model.ir_version < _FIRST_IR_WITH_OPSETS:
        return {"": 1}
    return imported_opsets(model.opset_import)
