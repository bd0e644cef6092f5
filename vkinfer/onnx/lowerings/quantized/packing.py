"""Packing small codes into words, and unpacking them. Everything runs least significant first."""

import math

from vkinfer import ops
from vkinfer.core.dtypes import UINT8, UINT32, UINT64
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import ceil_div
from vkinfer.onnx.ir.dtypes import from_onnx
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.ops import Value


def bit_fields(words: Value, bits: int, count: int) -> Value:
    """Replace each word along the last axis by its lowest `count` fields of `bits` bits."""
    shifts = ops.constant(range(0, bits * count, bits), words.dtype)
    fields = ops.elementwise("shift_right", ops.unsqueeze(words, [-1]), shifts) & ((1 << bits) - 1)
    return ops.reshape(fields, (*words.shape[:-1], words.shape[-1] * count))


def from_digits(digits: Value, radix: int, count: int) -> Value:
    """Read each run of `count` digits along the last axis as a number. A short last run ends in zeros."""
    *leading, length = digits.shape
    numbers = ceil_div(length, count)
    padded = ops.pad(digits, [(0, 0)] * len(leading) + [(0, numbers * count - length)])
    places = ops.constant([radix**place for place in range(count)], digits.dtype)
    return ops.reduce("add", ops.reshape(padded, (*leading, numbers, count)) * places, [-1])


def _regroup(words: Value, bits: int, new_bits: int) -> Value:
    """Cut the stream of bits along the last axis into words of another width."""
    common = math.gcd(bits, new_bits)
    return from_digits(bit_fields(words, common, bits // common), 1 << common, new_bits // common)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """Return the radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        check_choice("bits", bits, range(1, 9))
        return 1 << bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ModelError("give either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise ModelError(f"radix {radix} must be 2 to 256, and its power {group_size} must be from 2 to 2**63 - 1")
    return radix, group_size, (radix**group_size - 1).bit_length()


@lowering("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    storage = from_onnx(output_type)
    check_choice("output_type", storage.name, ("uint8", "uint32"))
    codes = ops.cast(ops.move_axis(x, axis, -1), UINT32 if width <= 32 else UINT64)
    words = _regroup(from_digits(codes, radix, group_size), width, 8 * storage.itemsize)
    return ops.move_axis(ops.cast(words, storage), -1, axis)


@lowering("Unpack")
def unpack(
    x: Value,
    count: Host,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    if count.size != 1 or count.item() < 0:
        raise ShapeError(f"count is {count.tolist()}, but must be one number of zero or more")
    length, word_bits = int(count.item()), 8 * x.dtype.itemsize
    words = ops.cast(ops.move_axis(x, axis, -1), UINT32 if width <= 32 else UINT64)
    needed = ceil_div(ceil_div(length, group_size) * width, word_bits)
    if words.shape[-1] != needed:
        raise ShapeError(f"{length} codes take {needed} words, but the input has {words.shape[-1]}")
    codes = _regroup(words, word_bits, width)
    if bits is None:
        places = ops.constant([radix**place for place in range(group_size)], codes.dtype)
        digits = ops.unsqueeze(codes, [-1]) / places % radix
        codes = ops.reshape(digits, (*codes.shape[:-1], codes.shape[-1] * group_size))
    return ops.move_axis(ops.cast(ops.slice_axis(codes, -1, 0, length), UINT8), -1, axis)
