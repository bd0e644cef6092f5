"""Weight-only quantisation: keeps weights packed where a QDQ model dequantises them for a matmul with floats."""

from collections.abc import Sequence

from vkinfer import ops
from vkinfer.compiler.rewrites.graph import ValueGraph
from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, extremes
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.matching import applies
from vkinfer.ops.packed import PackedMatMul, to_bytes, with_offsets
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose

_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_LONGEST_LOAD = 32
"""The most quantised values in one load. A column that is a single block is padded to a multiple of this."""


def pack_weights(graph: ValueGraph) -> ValueGraph:
    """Replace each matmul with dequantised constant weights by a `PackedMatMul`."""
    found = {x: packed for x in graph.order if isinstance(x.op, MatMul) and (packed := _packed(*x.inputs))}
    if not found:
        return graph

    def rule(value: Value, old: Value) -> Value | None:
        if old not in found:
            return None
        op, quantized, scales = found[old]
        return op.of(value.inputs[0], quantized, scales)

    return graph.rewritten(rule)


def _before_widening(value: Value) -> Value:
    while applies(value, "cast") and value.dtype == FLOAT32 and value.inputs[0].dtype in SINGLE_OR_LESS:
        value = value.inputs[0]
    return value


def _per_block(spread: Value, shape: Sequence[int], axis: int) -> tuple[Value, int] | None:
    """Undo the broadcast of a scale or a zero point over weights of `shape`, whose K axis is `axis`.

    Return the parameter as [N, blocks], and the size of a block.
    """
    k, columns = shape[axis], shape[1 - axis]
    spread = ops.reshape(spread, (1,) * (2 - spread.rank) + spread.shape)
    if spread.shape[axis] == 1:
        return ops.broadcast_to(ops.reshape(spread, (-1, 1)), (columns, 1)), round_up(k, _LONGEST_LOAD)
    if spread.op == Slice(axis, 0, 1, k):
        spread = spread.inputs[0]
    if not (isinstance(spread.op, Reshape) and isinstance(spread.inputs[0].op, Broadcast)):
        return None
    repeated, (source,) = spread.inputs[0], spread.inputs[0].inputs
    if not (repeated.rank == source.rank == 3 and source.shape[axis + 1] == 1):
        return None
    blocks, block = repeated.shape[axis : axis + 2]
    if (spread.shape[1 - axis], source.size, blocks) != (columns, columns * blocks, ceil_div(k, block)):
        return None
    source = source.inputs[0] if isinstance(source.op, Reshape) else source
    rows = ops.reshape(_before_widening(source), (columns, blocks) if axis else (blocks, columns))
    return ops.move_axis(rows, axis, 1), block


def _packed(x: Value, weights: Value) -> tuple[PackedMatMul, Value, Value] | None:
    """Match weights of the form `(quantized - zeros) * scales`, perhaps transposed or rounded to the dtype of `x`.

    Return the primitive, and its packed weights and scales.
    """
    if not (weights.is_constant and weights.rank == 2):
        return None
    axis = 0
    while isinstance(weights.op, Transpose) or (applies(weights, "cast") and weights.dtype in (FLOAT32, x.dtype)):
        axis ^= isinstance(weights.op, Transpose)
        weights = weights.inputs[0]
    if weights.dtype != FLOAT32 or not applies(weights, "multiply"):
        return None
    centred, scale = weights.inputs
    cast, zero = centred.inputs if applies(centred, "subtract") else (centred, None)
    if not applies(cast, "cast") or cast.shape != weights.shape or cast.inputs[0].dtype.name not in _BITS:
        return None
    quantized = ops.move_axis(cast.inputs[0], axis, 1)
    bits, signed = _BITS[quantized.dtype.name], extremes(quantized.dtype)[0] < 0
    if zero is not None and applies(zero, "cast") and zero.inputs[0].dtype == quantized.dtype:
        zero = zero.inputs[0]
    per_block = _per_block(scale, weights.shape, axis)
    zeros = _per_block(ops.constant(0, quantized.dtype) if zero is None else zero, weights.shape, axis)
    if per_block is None or zeros is None or (zeros[1] != per_block[1] and zeros[0].shape[1] > 1):
        return None
    (scales, block), zero = per_block, zeros[0]
    op = PackedMatMul(bits, block)
    if not op.takes(x):
        return None
    middle = 0 if signed else 1 << bits - 1
    known = zero.inputs[0].data if isinstance(zero.op, Broadcast) else zero.data
    offsets = None
    if known is None or (known.astype(FLOAT32) != middle).any():
        offsets = ops.broadcast_to(ops.cast(zero, FLOAT32) - middle, scales.shape)
        scales = scales if zero.dtype == quantized.dtype else ops.cast(scales, FLOAT32)
    padded = ops.pad(quantized, [(0, 0), (0, -quantized.shape[1] % block)])
    return op, to_bytes(padded, bits), with_offsets(scales, offsets)
