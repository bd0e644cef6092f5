"""Reads the fields of GGUF quantisation blocks. Every tensor here is [blocks, entries], and integers are int32."""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32, INT32, UINT16
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields


class BlockReader:
    """A cursor over uint8 [blocks, bytes]. Each call reads the next little-endian field of all blocks at once."""

    def __init__(self, blocks: Value) -> None:
        self._blocks = blocks
        self._offset = 0

    def bytes(self, count: int) -> Value:
        """Read unsigned bytes."""
        self._offset += count
        return ops.cast(ops.slice_axis(self._blocks, 1, self._offset - count, self._offset), INT32)

    def signed_bytes(self, count: int) -> Value:
        """Read signed bytes."""
        return (self.bytes(count) ^ 128) - 128

    def words(self, count: int, size: int = 2) -> Value:
        """Read integers of `size` bytes."""
        return join_fields(self.bytes(count * size), 8, size)

    def half(self) -> Value:
        """Read one float16, as float32."""
        return float16_from_bits(self.words(1))


def join_fields(parts: Value, bits: int, count: int) -> Value:
    """Join each run of `count` fields of `bits` bits into one integer."""
    joined = ops.slice_axis(parts, 1, 0, None, count)
    for index in range(1, count):
        joined = joined | ops.elementwise("shift_left", ops.slice_axis(parts, 1, index, None, count), bits * index)
    return joined


def float16_from_bits(bits: Value) -> Value:
    """Reinterpret 16 bits as a float16, and convert that to float32."""
    return ops.cast(ops.bitcast(ops.cast(bits, UINT16), FLOAT16), FLOAT32)


def bit_range(words: Value, start: int, bits: int) -> Value:
    """Return `bits` bits of each word, from bit `start` on."""
    return ops.elementwise("shift_right", words, start) & ((1 << bits) - 1)


def unpack_planes(data: Value, bits: int, run: int) -> Value:
    """Unpack each `run` bytes plane by plane: the lowest `bits` bits of them all, then the next bits, and so on."""
    fields = ops.reshape(bit_fields(data, bits, 8 // bits), (data.shape[0], -1, run, 8 // bits))
    return ops.reshape(ops.move_axis(fields, 3, 2), (data.shape[0], -1))


def repeat_to(values: Value, length: int) -> Value:
    """Repeat each entry equally often, so that a block has `length` entries."""
    return ops.repeat(values, 1, length // values.shape[1])


def scale_runs(scales: Value, quantized: Value) -> Value:
    """Split each block into as many equal runs as it has scales, and multiply each run by its scale in float32."""
    runs = ops.reshape(ops.cast(quantized, FLOAT32), (*scales.shape, -1))
    return ops.reshape(runs * ops.unsqueeze(ops.cast(scales, FLOAT32), [2]), quantized.shape)
