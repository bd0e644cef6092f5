"""Weights that onnxruntime's quantisers store in blocks of a few bits, each block with a scale of its own."""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, UINT8, extremes
from vkinfer.core.errors import ModelError, ShapeError, UnsupportedError
from vkinfer.core.shapes import ceil_div, normalize_axis
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.onnx.lowerings.math.matmul import swap_last_axes
from vkinfer.onnx.lowerings.operands import check_choice, check_rank
from vkinfer.onnx.lowerings.quantized.packing import bit_fields
from vkinfer.ops import Value
from vkinfer.ops.packed import PackedMatMul, to_bytes, with_offsets

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_FP4 = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
"""What the sixteen codes of bitsandbytes' two formats stand for, as parts of a block's largest magnitude."""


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
    accuracy_level: int = 0,  # the least accuracy that is acceptable, and the input's own is never below it
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for CUDA are not supported; export without prepacking")
    check_choice("bits", bits, (2, 4, 8))
    if block_size < 1 or block_size * bits % 8:
        raise ModelError(f"a block of {block_size} codes of {bits} bits does not fill whole bytes")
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
            scales = ops.cast(scales, FLOAT32)  # A narrower float would round the offsets, which lie beside them.
        offsets = ops.cast(_rows_of(zero_points, "zero_points", N, blocks), FLOAT32) - (1 << bits - 1)
    if a.shape[-1:] != (K,):
        raise ShapeError(f"A has shape {list(a.shape)}, but K is {K}")
    op = PackedMatMul(bits, block_size)
    if op.takes(a) and b.dtype == UINT8 and scales.dtype in SINGLE_OR_LESS:
        y = op.of(a, packed, with_offsets(scales, offsets))
    else:
        codes = ops.cast(ops.reshape(bit_fields(packed, bits, per_byte), (N, blocks, block_size)), FLOAT32)
        steps = codes - (1 << bits - 1) - (0 if offsets is None else ops.unsqueeze(offsets, [2]))
        weights = ops.cast(steps, a.dtype) * ops.cast(ops.unsqueeze(scales, [2]), a.dtype)
        y = ops.matmul(a, swap_last_axes(ops.slice_axis(ops.reshape(weights, (N, blocks * block_size)), 1, 0, K)))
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
    pairs = _rows_of(b, "B", ceil_div(N * K, 2), 1)
    codes = ops.reshape(ops.flip(bit_fields(pairs, 4, 2), [1]), (-1,))  # the high half of a byte comes first
    levels = ops.take(ops.constant(_NF4 if quant_type else _FP4, a.dtype), ops.slice_axis(codes, 0, 0, N * K))
    scales = ops.reshape(_rows_of(absmax, "absmax", ceil_div(N * K, block_size), 1), (-1,))
    weights = ops.reshape(levels * _per_element(scales, 0, block_size, N * K), (N, K))
    return ops.matmul(a, swap_last_axes(weights) if transB else weights)


def _per_element(per_block: Value, axis: int, block_size: int, length: int) -> Value:
    """Repeat each entry along `axis` for its block, up to `length`."""
    blocks = per_block.shape[axis]
    if blocks != ceil_div(length, block_size):
        raise ShapeError(f"{blocks} blocks of {block_size} do not fit an axis of size {length}")
    return ops.slice_axis(ops.repeat(per_block, axis, block_size), axis, 0, length)


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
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
    """Only the chosen rows are dequantised, so a table of embeddings stays small on the device."""
    check_rank(scales, "scales", data.rank)
    gather_axis, quantize_axis = (normalize_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but must not be negative")
    in_bytes = data.dtype == UINT8
    if in_bytes:
        check_choice("bits", bits, (2, 4, 8))

    def unpacked(x: Value) -> Value:
        return bit_fields(x, bits, 8 // bits) if in_bytes and bits < 8 else x

    shape = unpacked(data).shape
    rows = shape[gather_axis]
    block_size = block_size or max(shape[quantize_axis], 1)
    inside = ops.reshape((indices >= -rows) & (indices < rows), (*indices.shape, *[1] * (data.rank - gather_axis - 1)))
    axis = quantize_axis + (indices.rank - 1 if quantize_axis > gather_axis else 0)
    if indices.is_constant or gather_axis == quantize_axis:
        indices = ops.clip(ops.where(indices < 0, indices + rows, indices), 0, rows - 1)

    if data.is_constant and data.dtype.name in ("int4", "uint4") and gather_axis < data.rank - 1 and shape[-1] % 2 == 0:
        # Such a tensor would take a byte an element on the device.
        steps = _float_fields(ops.take(to_bytes(data, 4), indices, gather_axis), 4) + extremes(data.dtype)[0]
    else:
        codes = ops.take(data, indices, gather_axis)
        steps = _float_fields(codes, bits) if in_bytes and bits < 8 else ops.cast(codes, FLOAT32)
    whole = steps.shape
    # With an axis for the members of a block, its scale is a view, and needs no kernel to spread it.
    in_blocks = gather_axis != quantize_axis and scales.shape[quantize_axis] * block_size == shape[quantize_axis]
    if in_blocks:
        steps = ops.reshape(steps, (*whole[:axis], scales.shape[quantize_axis], block_size, *whole[axis + 1 :]))
        inside = ops.unsqueeze(inside, [max(axis + 1 - len(whole) + inside.rank, 0)])

    def chosen(per_block: Value) -> Value:
        if gather_axis == quantize_axis:
            return ops.take(per_block, indices / block_size, gather_axis)
        picked = ops.take(per_block, indices if per_block.shape[gather_axis] > 1 else indices * 0, gather_axis)
        spread = _per_element(picked, axis, block_size, shape[quantize_axis])
        return ops.unsqueeze(picked, [axis + 1]) if in_blocks else spread

    if zero_points is not None:
        offsets = ops.slice_axis(unpacked(zero_points), -1, 0, scales.shape[-1])
        steps = steps - ops.cast(chosen(offsets), FLOAT32)
    elif in_bytes:
        steps = steps - (1 << (bits - 1))
    return ops.reshape(ops.cast(ops.where(inside, steps * ops.cast(chosen(scales), FLOAT32), 0), scales.dtype), whole)


def _float_fields(octets: Value, bits: int) -> Value:
    """Unpack bytes by looking them up, which unlike shifting them can have an epilogue of floats."""
    fields = bit_fields(ops.positions((256, 1), 0, UINT8), bits, 8 // bits)
    return ops.reshape(ops.take(ops.cast(fields, FLOAT32), octets), (*octets.shape[:-1], octets.shape[-1] * 8 // bits))
