"""DequantizePacked, which decodes the block formats of GGUF files."""

import functools
import importlib
import math
from collections.abc import Sequence

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, UINT8
from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.onnx.ir.dtypes import from_onnx
from vkinfer.onnx.ir.registry import lowering
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.blocks.gguf import BLOCK_FORMATS

FORMATS = {f"gguf:{name}": layout for name, layout in BLOCK_FORMATS.items()}
"""The block formats, by the names that the `format` attribute gives them."""


@functools.cache
def _load_codebook(name: str) -> Value:
    """Return a codebook as float32 [entries, width], from the tables that the onnx package ships."""
    try:
        width, levels, bits, text = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS[name]
    except (ImportError, AttributeError, KeyError):
        raise UnsupportedError(f"the installed onnx package lacks the codebook {name}; upgrade it") from None
    choices = bit_fields(ops.constant(list(bytes.fromhex(text)), INT32), bits, 8 // bits).numpy()
    return ops.constant(np.array(levels)[choices].reshape(-1, width), FLOAT32)


@lowering("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    check_choice("format", format, FORMATS)
    layout = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % layout.values:
        raise ShapeError(f"shape {list(shape)} must end in whole {format} blocks of {layout.values} values")
    blocks = math.prod(shape) // layout.values
    if x.dtype != UINT8 or x.shape != (blocks * layout.size,):
        raise ShapeError(f"shape {list(shape)} takes {blocks * layout.size} bytes, not {x.dtype}{list(x.shape)}")
    if blocks == 0:
        return ops.full(shape, 0, from_onnx(output_dtype))
    codebook = None if layout.codebook is None else _load_codebook(layout.codebook)
    values = layout.dequantize(ops.reshape(x, (blocks, layout.size)), codebook)
    return ops.cast(ops.reshape(values, shape), from_onnx(output_dtype))
