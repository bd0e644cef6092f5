"""Uniform quantisation in blocks: a weight is `(quantised value - zero point) * scale`, with both given per block."""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, UINT8, extremes
from vkinfer.core.errors import ShapeError
from vkinfer.core.shapes import ceil_div
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.packed import PackedMatMul, to_bytes, with_offsets


def repeat_per_block(per_block: Value, axis: int, block_size: int, length: int) -> Value:
    """Repeat each entry along `axis` for every element of its block, `length` in all. The last block may be short."""
    blocks = per_block.shape[axis]
    if blocks != ceil_div(length, block_size):
        raise ShapeError(f"{blocks} blocks of {block_size} do not fit an axis of size {length}")
    return ops.slice_axis(ops.repeat(per_block, axis, block_size), axis, 0, length)


def matmul_blocks(
    x: Value, packed: Value, scales: Value, offsets: Value | None, *, k: int, bits: int, block_size: int
) -> Value:
    """Multiply `x` [..., K] by weights [K, N] that are quantised to 2, 4 or 8 bits, in blocks along K.

    `packed` is [N, bytes], laid out as for `PackedMatMul`. `scales` and the float32 `offsets` are [N, blocks]. The
    zero point of a block is `2 ** (bits - 1)` plus its offset. The weights stay packed if the kernels can read them,
    and are dequantised otherwise.
    """
    op = PackedMatMul(bits, block_size)
    if op.takes(x) and packed.dtype == UINT8 and scales.dtype in SINGLE_OR_LESS:
        return op.of(x, packed, with_offsets(scales, offsets))
    n, blocks = scales.shape
    quantized = ops.cast(ops.reshape(bit_fields(packed, bits, 8 // bits), (n, blocks, block_size)), FLOAT32)
    centered = quantized - (1 << bits - 1) - (0 if offsets is None else ops.unsqueeze(offsets, [2]))
    weights = ops.cast(centered, x.dtype) * ops.cast(ops.unsqueeze(scales, [2]), x.dtype)
    return ops.matmul(x, ops.move_axis(ops.slice_axis(ops.reshape(weights, (n, blocks * block_size)), 1, 0, k), -1, -2))


def gather_blocks(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Value:
    """Take entries along `gather_axis` of a table that is quantised in blocks along `quantize_axis`.

    Only the gathered rows are dequantised, so an embedding table stays small on the device. An index that is out of
    range gives zeros. Both axes count from the front, and a `block_size` of zero means the whole axis.

    If `data` is uint8, then it and `zero_points` hold values of `bits` bits, packed along the last axis, and the
    default zero point is `2 ** (bits - 1)`. For other dtypes each element is one value, and the default is zero.
    """
    in_bytes = data.dtype == UINT8

    def unpacked(x: Value) -> Value:
        return bit_fields(x, bits, 8 // bits) if in_bytes and bits < 8 else x

    shape = unpacked(data).shape
    rows = shape[gather_axis]
    block_size = block_size or max(shape[quantize_axis], 1)
    inside = ops.reshape((indices >= -rows) & (indices < rows), (*indices.shape, *[1] * (data.rank - gather_axis - 1)))
    axis = quantize_axis + (indices.rank - 1 if quantize_axis > gather_axis else 0)  # `quantize_axis` in the result
    if indices.is_constant or gather_axis == quantize_axis:
        indices = ops.clip(ops.where(indices < 0, indices + rows, indices), 0, rows - 1)

    if data.is_constant and data.dtype.name in ("int4", "uint4") and gather_axis < data.rank - 1 and shape[-1] % 2 == 0:
        # The device stores a 4-bit tensor with a byte for each element, so the table is packed first.
        values = _unpack_to_floats(ops.take(to_bytes(data, 4), indices, gather_axis), 4) + extremes(data.dtype)[0]
    else:
        quantized = ops.take(data, indices, gather_axis)
        values = _unpack_to_floats(quantized, bits) if in_bytes and bits < 8 else ops.cast(quantized, FLOAT32)
    result_shape = values.shape
    # If all blocks are full, their elements get an axis of their own. The scales then broadcast, and need no copy.
    has_block_axis = gather_axis != quantize_axis and scales.shape[quantize_axis] * block_size == shape[quantize_axis]
    if has_block_axis:
        blocks = scales.shape[quantize_axis]
        values = ops.reshape(values, (*result_shape[:axis], blocks, block_size, *result_shape[axis + 1 :]))
        inside = ops.unsqueeze(inside, [max(axis + 1 - len(result_shape) + inside.rank, 0)])

    def gathered(per_block: Value) -> Value:
        """Return the scales or the zero points of the gathered rows, shaped to broadcast against `values`."""
        if gather_axis == quantize_axis:
            return ops.take(per_block, indices / block_size, gather_axis)
        picked = ops.take(per_block, indices if per_block.shape[gather_axis] > 1 else indices * 0, gather_axis)
        repeated = repeat_per_block(picked, axis, block_size, shape[quantize_axis])
        return ops.unsqueeze(picked, [axis + 1]) if has_block_axis else repeated

    if zero_points is not None:
        zero_points = ops.slice_axis(unpacked(zero_points), -1, 0, scales.shape[-1])
        values = values - ops.cast(gathered(zero_points), FLOAT32)
    elif in_bytes:
        values = values - (1 << (bits - 1))
    result = ops.where(inside, values * ops.cast(gathered(scales), FLOAT32), 0)
    return ops.reshape(ops.cast(result, scales.dtype), result_shape)


def _unpack_to_floats(packed: Value, bits: int) -> Value:
    """Unpack bytes through a look-up table. Float arithmetic can fuse into a gather, but not into integer shifts."""
    fields = bit_fields(ops.positions((256, 1), 0, UINT8), bits, 8 // bits)
    return ops.reshape(ops.take(ops.cast(fields, FLOAT32), packed), (*packed.shape[:-1], packed.shape[-1] * 8 // bits))
