"""Element types. They are NumPy's, with ml_dtypes for those that NumPy lacks."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

SINGLE_OR_LESS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
"""The floats that the tuned kernels take. They all compute in float32."""

NARROW_INTEGERS: tuple[DType, ...] = tuple(map(np.dtype, ("uint4", "int4", "uint2", "int2")))
"""Integers of fewer than 8 bits. Like the narrow floats, each element takes one byte."""

NARROW_FLOATS: tuple[DType, ...] = (
    *map(np.dtype, ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")),
    *map(np.dtype, ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")),
)
"""Kernels only move and cast these. Arithmetic on them goes through float32."""


def is_float(dtype: DType) -> bool:
    """Tell whether `dtype` is a floating-point type of any width."""
    return dtype.kind == "f" or "float" in dtype.type.__name__


def is_integer(dtype: DType) -> bool:
    """Tell whether `dtype` is a signed or unsigned integer of any width. Booleans are not."""
    return dtype.kind in "iu" or "int" in dtype.type.__name__


def accumulator(dtype: DType) -> DType:
    """Return the type in which sums of `dtype` are kept."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """Return the least and the greatest value: the infinities, for floats."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)
