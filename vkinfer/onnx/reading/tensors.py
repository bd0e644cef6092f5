"""Decoding of `TensorProto` and `SparseTensorProto`, with their sizes checked before anything is allocated."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from vkinfer.core.dtypes import BOOL, INT32, INT64, STRING, Array, DType, is_integer
from vkinfer.core.errors import ModelError, UnsupportedError
from vkinfer.core.graph import Value, weight
from vkinfer.core.shapes import Shape, ceil_div, check_size
from vkinfer.core.stored import stored
from vkinfer.onnx.ir.dtypes import bit_width, from_onnx
from vkinfer.onnx.ir.limits import MAX_AXES
from vkinfer.onnx.reading.external import ExternalData
from vkinfer.onnx.reading.outline import LARGE_BYTES

_INSPECTED = (STRING, BOOL, INT32, INT64)
"""Dtypes that are always read at load, because lowerings inspect constant masks and indices to check and simplify."""


def check_limits(shape: Shape) -> None:
    """Refuse a shape that has a negative size, or exceeds the limits on rank or elements."""
    if len(shape) > MAX_AXES:
        raise UnsupportedError(f"a tensor has rank {len(shape)}, and the limit is {MAX_AXES}")
    if any(size < 0 for size in shape):
        raise ModelError(f"shape {list(shape)} has a negative size")
    check_size(shape)


def _measure(tensor: TensorProto) -> tuple[Shape, DType, int]:
    """Return the shape, the dtype, and the bits that one element takes in a file."""
    shape, dtype = tuple(tensor.dims), from_onnx(tensor.data_type)
    check_limits(shape)
    return shape, dtype, bit_width(dtype)


def decode_weight(tensor: TensorProto, external: ExternalData) -> Value:
    """Return a constant. A large one in a file is read lazily, so that it can be dropped from memory and read again."""
    if tensor.data_location == TensorProto.EXTERNAL:
        shape, dtype, bits = _measure(tensor)
        size, data_type = ceil_div(math.prod(shape) * bits, 8), tensor.data_type
        if size >= LARGE_BYTES and dtype not in _INSPECTED:
            read = external.reader(tensor, size)
            external.unread.append(stored(lambda: _from_bytes(read(), data_type, shape), dtype, shape))
            return external.unread[-1]
    return weight(decode(tensor, external))


def decode(tensor: TensorProto, external: ExternalData) -> Array:
    """Return the contents. Raw and external bytes are viewed in place, unless their elements are packed."""
    shape, dtype, bits = _measure(tensor)
    count = math.prod(shape)
    size = ceil_div(count * bits, 8)
    if dtype != STRING and tensor.data_location == TensorProto.EXTERNAL:
        return _from_bytes(external.reader(tensor, size)(), tensor.data_type, shape)
    if dtype != STRING and (raw := tensor.raw_data):
        if len(raw) != size:
            raise ModelError(f"{dtype}{list(shape)} needs {size} bytes, but it has {len(raw)}")
        return _from_bytes(raw, tensor.data_type, shape)

    entries = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    needed = size if bits in (2, 4) else count
    if len(entries) != needed:
        raise ModelError(f"{dtype}{list(shape)} needs {needed} values, but it has {len(entries)}")
    if count == 0:
        return np.empty(shape, dtype)
    if dtype == STRING:
        return np.array(decode_strings(entries), object).reshape(shape)
    return numpy_helper.to_array(tensor)


def decode_strings(entries: Iterable[bytes]) -> list[str]:
    """Decode ONNX's strings, which are UTF-8."""
    try:
        return [entry.decode() for entry in entries]
    except UnicodeDecodeError as error:
        raise ModelError(f"a string is not UTF-8: {error}") from None


def _from_bytes(raw: bytes | memoryview, data_type: int, shape: Shape) -> Array:
    dtype = from_onnx(data_type)
    if bit_width(dtype) < 8:
        return numpy_helper.to_array(TensorProto(data_type=data_type, dims=shape, raw_data=bytes(raw)))
    if dtype == BOOL:  # Kernels assume that a boolean is 0 or 1.
        return np.frombuffer(raw, np.uint8).astype(BOOL).reshape(shape)
    return _native(np.frombuffer(raw, f"<u{dtype.itemsize}"), dtype).reshape(shape)


def _native(words: Array, dtype: DType) -> Array:
    return words.astype(words.dtype.newbyteorder("="), copy=False).view(dtype)


def decode_sparse(tensor: SparseTensorProto, external: ExternalData) -> Array:
    """Return the dense contents."""
    shape = tuple(tensor.dims)
    check_limits(shape)
    values = decode(tensor.values, external)
    dense = np.full(shape, "", object) if values.dtype == STRING else np.zeros(shape, values.dtype)
    if values.size == 0:
        return dense
    indices = decode(tensor.indices, external)
    if values.ndim != 1 or indices.shape not in (values.shape, (values.size, len(shape))):
        raise ModelError(f"indices {list(indices.shape)} do not fit values {list(values.shape)}")
    bounds = dense.size if indices.ndim == 1 else np.array(shape)
    if not is_integer(indices.dtype) or (indices < 0).any() or (indices >= bounds).any():
        raise ModelError(f"its indices are not positions in shape {list(shape)}")
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
