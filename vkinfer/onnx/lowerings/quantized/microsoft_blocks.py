"""onnxruntime's operators for block-quantised weights: MatMulNBits, MatMulBnb4 and GatherBlockQuantized."""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, UINT8
from vkinfer.core.errors import ModelError, ShapeError, UnsupportedError
from vkinfer.core.shapes import ceil_div, normalize_axis
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.onnx.lowerings.math.matmul import swap_last_axes
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.blocks.bitsandbytes import FP4_LEVELS, NF4_LEVELS, dequantize_4bit
from vkinfer.ops.blocks.uniform import gather_blocks, matmul_blocks
from vkinfer.ops.checks import check_rank


def _rows_of(x: Value, name: str, rows: int, length: int) -> Value:
    if x.size != rows * length:
        raise ShapeError(f"{name} has shape {list(x.shape)}, but must hold {rows} rows of {length}")
    return ops.reshape(x, (rows, length))


@lowering("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the lowest precision allowed; the input's dtype, which is used, always meets it
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for CUDA are not supported; export without prepacking")
    check_choice("bits", bits, (2, 4, 8))
    if block_size < 1 or block_size * bits % 8:
        raise ModelError(f"a block of {block_size} values of {bits} bits does not fill whole bytes")
    if g_idx is not None:
        raise UnsupportedError("g_idx is not supported; quantise without reordering")
    blocks, per_byte = ceil_div(K, block_size), 8 // bits
    packed, scales = _rows_of(b, "B", N, blocks * block_size // per_byte), _rows_of(scales, "scales", N, blocks)
    offsets = None
    if zero_points is not None:
        if zero_points.dtype == UINT8:
            fields = bit_fields(_rows_of(zero_points, "zero_points", N, ceil_div(blocks, per_byte)), bits, per_byte)
            zero_points = ops.slice_axis(fields, 1, 0, blocks)
        else:
            # The offsets are stored in one tensor with the scales, and a narrower float would round them.
            scales = ops.cast(scales, FLOAT32)
        offsets = ops.cast(_rows_of(zero_points, "zero_points", N, blocks), FLOAT32) - (1 << bits - 1)
    if a.shape[-1:] != (K,):
        raise ShapeError(f"A has shape {list(a.shape)}, but K is {K}")
    y = matmul_blocks(a, packed, scales, offsets, k=K, bits=bits, block_size=block_size)
    return y if bias is None else y + bias


@lowering("MatMulBnb4", domain=MICROSOFT)
def matmul_bitsandbytes(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    check_choice("quant_type", quant_type, (0, 1))
    if block_size < 1:
        raise ModelError(f"block_size is {block_size}, but must be positive")
    packed = _rows_of(b, "B", ceil_div(N * K, 2), 1)
    absmax = _rows_of(absmax, "absmax", ceil_div(N * K, block_size), 1)
    levels = NF4_LEVELS if quant_type else FP4_LEVELS
    weights = ops.reshape(dequantize_4bit(packed, absmax, levels, block_size, N * K, a.dtype), (N, K))
    return ops.matmul(a, swap_last_axes(weights) if transB else weights)


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    check_rank(scales, "scales", data.rank)
    gather_axis, quantize_axis = (normalize_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but must not be negative")
    if data.dtype == UINT8:
        check_choice("bits", bits, (2, 4, 8))
    return gather_blocks(
        data,
        indices,
        scales,
        zero_points,
        bits=bits,
        block_size=block_size,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
    )
