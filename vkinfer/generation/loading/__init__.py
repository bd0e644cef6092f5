"""From a model's name or path to its folder, whether it is stored as safetensors, GGUF or ONNX."""

import os
from collections.abc import Callable
from pathlib import Path

from vkinfer.core.errors import InputError, ModelError, OutOfMemoryError, UnsupportedError
from vkinfer.generation.checkpoints.matrices import Quantization
from vkinfer.generation.checkpoints.safetensors_files import INDEX_SUFFIX
from vkinfer.generation.folder import Folder
from vkinfer.generation.loading.checkpoint import SafetensorsFolder
from vkinfer.generation.loading.hub import hub_name
from vkinfer.generation.loading.sources import fetch_model, local_model
from vkinfer.gpu import Device
from vkinfer.gpu.memory.allocator import format_bytes

_SAFETENSORS = (".safetensors", INDEX_SUFFIX)
NOT_SAFETENSORS = "quantize applies to safetensors, and {} keeps the types that it has"


def open_folder(
    source: str | os.PathLike[str], quantize: Quantization | None = None, device: Callable[[], Device] | None = None
) -> Folder:
    """Open a model from its path or its name on the Hugging Face hub. No weights are read.

    Nothing large is downloaded if `quantize` does not apply to it, or if it is sure not to fit the `device`.
    """

    def check_download(file: str, nbytes: int) -> None:
        if quantize and not file.endswith(_SAFETENSORS):
            raise InputError(NOT_SAFETENSORS.format(file))
        if device is not None:
            check_size(nbytes // (1 if file.endswith(".gguf") else 8 if quantize else 2), device(), "at least ")

    try:
        name = hub_name(source)
        path = Path(source).expanduser() if name is None else fetch_model(name, check_download)
        if not os.path.exists(path):
            raise ModelError(
                f"there is no {path}: name a model's folder or file, or a model on the Hugging Face hub as owner/name"
            )
        return _open(local_model(path))
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'loading {source} needs {error.name}: pip install "vkinfer[text]"') from None


def _open(path: Path) -> Folder:
    if path.name.endswith(_SAFETENSORS):
        return SafetensorsFolder(path)
    if path.suffix.lower() == ".gguf" or _starts_as_gguf(path):
        from vkinfer.generation.loading.gguf_folder import GgufFolder

        return GgufFolder(path)
    return Folder(path)


def _starts_as_gguf(path: Path) -> bool:
    """Some programs store GGUF files under their hashes."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def check_size(nbytes: int, device: Device, bound: str = "") -> None:
    capacity = device.allocator.storage_capacity_bytes
    if nbytes > capacity:
        raise OutOfMemoryError(
            f"the model's weights take {bound}{format_bytes(nbytes)}, and {device.info.name} can use "
            f"{format_bytes(capacity)}. Choose a smaller model or GGUF file, or use the option quantize"
        )
