"""Run ONNX models on any GPU with a Vulkan driver."""

import importlib
from typing import TYPE_CHECKING, Any

from vkinfer.core.errors import (
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    Error,
    InputError,
    LaunchError,
    ModelError,
    NoDeviceError,
    OutOfMemoryError,
    PerformanceWarning,
    ShapeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from vkinfer import backend, nn
    from vkinfer.gpu import devices
    from vkinfer.session import InferenceSession
    from vkinfer.tensors import Tensor, arange, from_dlpack, full, grad, jit, memory, ones, tensor, zeros

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "DeviceLostError",
    "DeviceTimeoutError",
    "Error",
    "InferenceSession",
    "InputError",
    "LaunchError",
    "ModelError",
    "NoDeviceError",
    "OutOfMemoryError",
    "PerformanceWarning",
    "ShapeError",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "arange",
    "backend",
    "devices",
    "from_dlpack",
    "full",
    "grad",
    "jit",
    "memory",
    "nn",
    "ones",
    "tensor",
    "zeros",
]

# Imported on first use, so that a program that only lists devices does not wait for onnx to load.
_HOMES = {"InferenceSession": "vkinfer.session", "devices": "vkinfer.gpu"}
_HOMES |= dict.fromkeys(
    ["Tensor", "arange", "from_dlpack", "full", "grad", "jit", "memory", "ones", "tensor", "zeros"], "vkinfer.tensors"
)

if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("backend", "nn"):
            return importlib.import_module(f"vkinfer.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'vkinfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
