"""Weights that lie in files beside the model."""

import mmap
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from vkinfer.core.errors import ModelError

_SMALLEST_MAPPED = 1 << 20
_MOST_MAPPED = 256
"""A mapping holds a file descriptor, and some exporters write a file for each tensor."""
_LFS_POINTER = b"version https://git-lfs"


class ExternalData:
    """Maps each file once. A mapping lasts as long as the arrays that view it."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, memoryview] = {}
        self._mapped = 0

    def read(self, tensor: TensorProto, size: int) -> memoryview:
        """Return the `size` bytes of `tensor`."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or 0) or size
        except ValueError:
            raise ModelError(f"the offset and length of its external data are not numbers: {fields}") from None
        if length != size:
            raise ModelError(f"its shape needs {size} bytes, but its external data has length {length}")
        if location not in self._files:
            self._files[location] = self._open(location)
        contents = self._files[location]
        if offset < 0 or offset + size > len(contents):
            raise ModelError(
                f"it lies at bytes {offset} to {offset + size} of {location}, which has {len(contents)}; "
                "the file is truncated or belongs to another model"
            )
        return contents[offset : offset + size]

    def _open(self, location: str) -> memoryview:
        try:
            with self._find(location).open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ModelError(f"{location} is a Git LFS pointer; fetch the file itself with `git lfs pull`")
                if file.seek(0, 2) < _SMALLEST_MAPPED or self._mapped == _MOST_MAPPED:
                    file.seek(0)
                    return memoryview(file.read())
                self._mapped += 1
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise ModelError(f"cannot read its external data {location}: {error.strerror}") from error

    def _find(self, location: str) -> Path:
        # Windows' rules know both separators and drives, so they refuse the same locations on every system.
        parsed = PureWindowsPath(location)
        if not location or parsed.anchor or ".." in parsed.parts:
            raise ModelError(f"the location {location!r} of its external data is not inside the model's directory")
        if self._model_path is None:
            raise ModelError(f"its data is in the file {location}; pass the model's path so that the file can be found")
        # In the Hugging Face cache both files are links, and only the links have their proper names.
        for directory in (self._model_path.parent, self._model_path.resolve().parent):
            path = directory.joinpath(*parsed.parts)
            if path.is_file():
                return path
        raise ModelError(f"its external data {location} is missing; put that file in {self._model_path.parent}")
