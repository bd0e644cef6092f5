"""Reads weights that are stored in files: external data beside the model, or large tensors in the model's own file."""

import functools
import os
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from vkinfer.core.errors import ModelError
from vkinfer.core.graph import Value
from vkinfer.core.workers import Workers
from vkinfer.onnx.reading.datafile import LFS_POINTER, LFS_SIGNATURE, DataFile
from vkinfer.onnx.reading.outline import OWN_FILE

MAX_READ_AHEAD = 1 << 31
"""The most bytes of weights that are read at load. The rest are read when a plan needs them."""
_MAX_OPEN_FILES = 16
"""The most files that are kept open. Each takes a descriptor, and some exporters write a file for each tensor."""


class ExternalData:
    """The files that hold one model's weights. Each is opened once."""

    def __init__(self, model_file: DataFile | None) -> None:
        self.unread: list[Value] = []
        self._model_path = model_file.path if model_file else None
        self._files = {OWN_FILE: model_file} if model_file else {}

    def read_ahead(self) -> None:
        """Read the weights in `unread`, so that the first run neither waits for their files nor depends on them."""
        totals = accumulate(value.size * value.dtype.itemsize for value in self.unread)
        first = [value for value, total in zip(self.unread, totals, strict=True) if total <= MAX_READ_AHEAD]
        with Workers(min(os.cpu_count() or 1, 4), "vkinfer-read") as pool:
            list(pool.map(Value.numpy, first))
        self.unread.clear()

    def reader(self, tensor: TensorProto, size: int) -> Callable[[], memoryview]:
        """Return a function that reads the `size` bytes of `tensor`."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or 0) or size
        except ValueError:
            raise ModelError(f"the offset and length of its external data are not numbers: {fields}") from None
        if length != size:
            holder = "data" if location == OWN_FILE else "external data"
            raise ModelError(f"its shape needs {size} bytes, but its {holder} has length {length}")
        if location not in self._files:
            self._files[location] = self._open(location)
        file = self._files[location]
        if offset < 0 or offset + size > file.size:
            raise ModelError(
                f"it lies at bytes {offset} to {offset + size} of {location}, which has {file.size}; "
                "the file is truncated or belongs to another model"
            )
        return functools.partial(file.read, offset, size)

    def _open(self, location: str) -> DataFile:
        try:
            path = self._find(location)
            with path.open("rb") as file:
                if file.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
                    raise ModelError(f"{location} is {LFS_POINTER}")
                return DataFile(path, file, hold=len(self._files) < _MAX_OPEN_FILES)
        except OSError as error:
            raise ModelError(f"cannot read its external data {location}: {error.strerror}") from error

    def _find(self, location: str) -> Path:
        # Windows paths allow both separators and drive letters, so this refuses the same locations on every system.
        parsed = PureWindowsPath(location)
        if not location or parsed.anchor or ".." in parsed.parts:
            raise ModelError(f"the location {location!r} of its external data is not inside the model's directory")
        if self._model_path is None:
            raise ModelError(f"its data is in the file {location}; pass the model's path so that the file can be found")
        # In the Hugging Face cache, the model and its data are symbolic links, and only the links have the real names.
        for directory in (self._model_path.parent, self._model_path.resolve().parent):
            path = directory.joinpath(*parsed.parts)
            if path.is_file():
                return path
        raise ModelError(f"its external data {location} is missing; put that file in {self._model_path.parent}")
