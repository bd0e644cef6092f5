"""From what the user passes to a `ModelProto`, with a diagnosis for files that are not models."""

import os
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from vkinfer.core.errors import InputError, ModelError
from vkinfer.onnx.limits import MOST_FILE_BYTES

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_EXPORT = "export it to ONNX first"
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the file itself with `git lfs pull`"),
    (0, b"/annex/objects/", "a git-annex pointer; fetch the file itself with `git annex get`"),
    (0, b"<", "an HTML or XML page; download the raw file, not the page that shows it"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras checkpoint; unpack it or {_EXPORT}"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it"),
    (257, b"ustar", "a tar archive; unpack it"),
    (0, b"GGUF", f"a GGUF model; {_EXPORT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model; {_EXPORT}"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (4, b"TFL3", f"a TensorFlow Lite model; {_EXPORT}"),
    (4, b"ORTM", "in onnxruntime's own .ort format; use the .onnx file that it was made from"),
    (6, b'\0\0{"', f"a safetensors file, which holds weights but no graph; {_EXPORT}"),
    (0, b"\x80", f"a Python pickle, such as an old PyTorch checkpoint; {_EXPORT}"),
    (0, b"{", "JSON text"),
)


def read_proto(source: Source) -> tuple[ModelProto, Path | None]:
    """Return the model, without its external data, and its path if it has one."""
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(os.fsdecode(source)).absolute()
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            with path.open("rb") as file:
                kind = recognise(file.read(512)) or "too large for one ONNX file; save it with external data"
            raise ModelError(f"{path} is {kind}")
        contents = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
    return _parse(contents, str(path)), path


def recognise(head: bytes) -> str | None:
    """Say what else a file that starts with `head` is, and what to do about it."""
    for candidate in (head, head.removeprefix(b"\xef\xbb\xbf").lstrip()):
        for offset, signature, kind in _SIGNATURES:
            if candidate.startswith(signature, offset):
                return kind
    return None


def _parse(contents: bytes, subject: str) -> ModelProto:
    if not contents:
        raise ModelError(f"{subject} is empty")
    model = ModelProto()
    try:
        model.ParseFromString(contents)
    except (DecodeError, UnicodeDecodeError):
        fault = "it is truncated, damaged or in another format"
    else:
        if model.HasField("graph"):
            return model
        fault = "it holds no graph, so it is truncated or in another format"
    kind = recognise(contents[:512])
    raise ModelError(f"{subject} is not an ONNX model: {f'it is {kind}' if kind else fault}")
