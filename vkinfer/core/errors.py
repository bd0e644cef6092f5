"""Every exception and warning that vkinfer raises."""


class Error(Exception):
    """Base of every error that vkinfer raises."""


class ModelError(Error):
    """A model cannot be read, or contradicts the ONNX specification."""


class UnsupportedError(Error):
    """A valid model needs an operator, attribute or dtype that vkinfer or this device lacks."""


class InputError(Error, ValueError):
    """An argument or a feed has the wrong name, dtype, shape or value."""


class KindError(InputError, TypeError):
    """An operation does not apply to this type or dtype."""


class StateError(InputError, RuntimeError):
    """A value, a binding or an options object is in the wrong state. It is a RuntimeError, as in onnxruntime."""


class ShapeError(InputError):
    """The operands of an operation do not fit each other."""


class IndexingError(ShapeError, IndexError):
    """An index is out of range, or is not a valid kind of index."""


class PrecisionError(Error, OverflowError):
    """A value overflowed float16 in a run that could not be repeated. The next run keeps that value in float32."""


class DeviceError(Error):
    """The Vulkan loader, driver or device failed."""


class NoDeviceError(DeviceError):
    """There is no loader, no driver, or no device that matches the request."""


class OutOfMemoryError(DeviceError, MemoryError):
    """No heap has room for an allocation."""


class DeviceTimeoutError(DeviceError, TimeoutError):
    """Submitted work did not finish in time. It may still be running."""


class DeviceLostError(DeviceError):
    """The driver reset or dropped the device."""


class LaunchError(DeviceError):
    """A dispatch breaks a limit of the device or the interface of its shader. It was not recorded."""


class PerformanceWarning(UserWarning):
    """Results will be right, but slower than the hardware allows."""
