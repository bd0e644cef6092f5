"""Constant and Identity, which return an attribute or an input unchanged."""

from typing import Any

import numpy as np

from vkinfer.core.dtypes import FLOAT32, INT64, STRING
from vkinfer.core.errors import ModelError
from vkinfer.core.graph import Value, weight
from vkinfer.onnx.ir.registry import Item, lowering

_LITERALS = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
    "value_string": STRING,
    "value_strings": STRING,
}


@lowering("Constant", host=True)
def constant(**attributes: Any) -> Value:
    """The loader calls this once, and keeps the result with the initializers."""
    if len(attributes) == 1:
        [(name, contents)] = attributes.items()
        if name in _LITERALS:
            return weight(np.array(contents, _LITERALS[name]))
        if name in ("value", "sparse_value") and isinstance(contents, Value):
            return contents
    raise ModelError(f"it needs exactly one attribute that holds its value, but has {sorted(attributes)}")


# A model that onnxruntime has saved may contain the copies that it inserted between execution providers.
@lowering("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(x: Item) -> Item:
    return x
