"""Reads a `ModelProto` from a path or bytes, and says what a file is if it is not an ONNX model."""

import os
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from vkinfer.core.errors import KindError, ModelError, UnsupportedError
from vkinfer.onnx.ir.limits import MAX_FILE_BYTES, MAX_NESTING
from vkinfer.onnx.reading.datafile import LFS_POINTER, LFS_SIGNATURE, DataFile
from vkinfer.onnx.reading.outline import outline

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_EXPORT = "export it to ONNX first"
_ORT_SIGNATURE = b"\0\0ORTM"
"""Bytes 2 to 7 of a .ort file: the high bytes of a small offset, and the format's identifier."""
_SIGNATURES = (
    (0, LFS_SIGNATURE, LFS_POINTER),
    (0, b"/annex/objects/", "a git-annex pointer; fetch the file itself with `git annex get`"),
    (0, b"<", "an HTML or XML page; download the raw file, not the page that shows it"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras checkpoint; unpack it or {_EXPORT}"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it"),
    (257, b"ustar", "a tar archive; unpack it"),
    (0, b"GGUF", f"a GGUF model; {_EXPORT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model; {_EXPORT}"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (4, b"TFL3", f"a TensorFlow Lite model; {_EXPORT}"),
    (6, b'\0\0{"', f"a safetensors file, which holds weights but no graph; {_EXPORT}"),
    (0, b"\x80", f"a Python pickle, such as an old PyTorch checkpoint; {_EXPORT}"),
    (0, b"{", "JSON text"),
)


def read_proto(source: Source) -> tuple[ModelProto, DataFile | None]:
    """Return the model and its file, if it has one. Large tensors in that file are left there, as external data."""
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), None
    if not isinstance(source, str | os.PathLike):
        raise KindError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(os.fsdecode(source)).absolute()
    try:
        with path.open("rb") as file:
            data = DataFile(path, file)
            head = file.read(512) if data.size else b""
            _refuse_ort_format(head, str(path))
            if data.size > MAX_FILE_BYTES:
                kind = recognise(head) or "too large for one ONNX file; save it with external data"
                raise ModelError(f"{path} is {kind}")
            # A pipe has no size, and can be read only once.
            model = _outlined(outline(file, data.size)) if data.size else None
            if model is not None:
                return model, data
            if data.size:
                file.seek(0)
            contents = file.read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
    return _parse(contents, str(path)), data


def _refuse_ort_format(head: bytes, subject: str) -> None:
    if head.startswith(_ORT_SIGNATURE, 2):
        raise ModelError(
            f"{subject} is not an ONNX model: it is in the .ort format, which only onnxruntime reads. Use the .onnx "
            "file that it was made from. If onnxruntime saved it, give optimized_model_filepath a name that ends in "
            ".onnx, and leave session.save_model_format unset"
        )


def _outlined(contents: bytes | None) -> ModelProto | None:
    """Parse an outline, or return None. The caller then parses the whole file, to report what is wrong with it."""
    try:
        return _parse(contents or b"", "the outline")
    except ModelError:
        return None


def recognise(head: bytes) -> str | None:
    """Return a description of the file format that starts with `head`, with advice, or None if it is unknown."""
    for candidate in (head, head.removeprefix(b"\xef\xbb\xbf").lstrip()):
        for offset, signature, kind in _SIGNATURES:
            if candidate.startswith(signature, offset):
                return kind
    return None


def _parse(contents: bytes, subject: str) -> ModelProto:
    if not contents:
        raise ModelError(f"{subject} is empty")
    _refuse_ort_format(contents, subject)
    model = ModelProto()
    try:
        model.ParseFromString(contents)
    except (DecodeError, UnicodeDecodeError) as error:
        if "depth" in str(error).lower() and not recognise(contents[:512]):
            raise UnsupportedError(
                f"{subject} is nested deeper than protobuf can read, which is about {MAX_NESTING} levels of subgraphs"
            ) from None
        fault = "it is truncated, damaged or in another format"
    else:
        if model.HasField("graph"):
            return model
        fault = "it holds no graph, so it is truncated or in another format"
    kind = recognise(contents[:512])
    raise ModelError(f"{subject} is not an ONNX model: {f'it is {kind}' if kind else fault}")
