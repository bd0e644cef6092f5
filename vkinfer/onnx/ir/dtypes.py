"""Translation between ONNX's element types and NumPy's."""

import functools

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from vkinfer.core.dtypes import DType, is_float, is_integer
from vkinfer.core.errors import ModelError, UnsupportedError


@functools.cache
def from_onnx(data_type: int) -> DType:
    """Return the dtype for a `TensorProto.DataType`."""
    if data_type == TensorProto.UNDEFINED:
        raise ModelError("an element type is undefined")
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(data_type))
    except KeyError:
        raise UnsupportedError(
            f"element type {data_type} is unknown to the installed onnx package; upgrade it"
        ) from None
    if dtype.kind == "c":
        raise UnsupportedError(f"element type {dtype} is not supported")
    return dtype


def to_onnx(dtype: DType) -> int:
    """Return the `TensorProto.DataType` for a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def type_name(data_type: int) -> str:
    """Return the name that the ONNX specification gives an element type, such as "float" or "int64"."""
    known = data_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(data_type)).lower() if known else f"type {data_type}"


@functools.cache
def bit_width(dtype: DType) -> int:
    """Return the bits that an element has in ONNX, which packs the types that take a whole byte here."""
    if dtype.itemsize == 1 and is_integer(dtype):
        return int(ml_dtypes.iinfo(dtype).bits)  # type: ignore[no-untyped-call]
    if dtype.itemsize == 1 and is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)  # type: ignore[no-untyped-call]
    return 8 * dtype.itemsize
