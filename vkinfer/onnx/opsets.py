"""Which versions of the operators a model means."""

from collections.abc import Iterable

from onnx import ModelProto, OperatorSetIdProto, defs, version_converter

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
        return version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise UnsupportedError(
            f"the model has opset {opset}, and ONNX's version converter cannot raise it to {OLDEST_OPSET}: {error}"
        ) from error
