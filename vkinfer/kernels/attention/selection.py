"""Brings an `Attention` into a form that one of the kernels can run, and partitions one that is too large."""

import functools
import itertools
import math
from collections.abc import Iterator

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32, SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.symbolic import always_equal, is_symbolic, upper_bound
from vkinfer.kernels.attention.decode import MAX_HEAD_DIM
from vkinfer.kernels.attention.flash_tiling import fitting_tilings
from vkinfer.kernels.base.encoding import LARGE_INPUTS
from vkinfer.kernels.base.partitioning import Partition, broadcast_axis, concatenated, independent
from vkinfer.kernels.base.registry import partition_rule
from vkinfer.kernels.base.storage import chunk_width
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.coopmat import uses_coopmat
from vkinfer.ops.attention.grid_masks import with_factored_mask
from vkinfer.ops.attention.parts import for_queries, has_query_axis, written_out
from vkinfer.ops.attention.primitive import Attention, DecodeAttention
from vkinfer.ops.creation import placed
from vkinfer.ops.matching import is_map
from vkinfer.ops.views import Broadcast, Reshape, Transpose

FEW_QUERIES = 4
"""Attention with at most this many queries uses the decode kernel."""
MAX_STORED_SCORES = 1 << 26
"""Matmuls are faster than the kernels for a head that is too wide for a tile, and are used up to this many scores."""
MAX_PART_SCORES = 1 << 25
"""Past that, if no kernel takes the head, each part of the queries gets at most about this many."""


def for_kernels(value: Value, target: Target) -> Value | None:
    """Return an `Attention` in a form that never stores all its scores, or None if it is best written out whole.

    Where no attention kernel suits and the scores are many, that form is matmuls on parts of the queries.
    """
    if (fused := _fused(value, target)) is not None:
        return fused
    if (scores := _score_count(value)) <= MAX_STORED_SCORES:
        return None
    queries, head_dim, parts = value.shape[-2], value.inputs[1].shape[-1], 1
    # Halving ends before a part's scores take less room than the keys. Its guards let the sizes stay symbolic.
    while scores > MAX_PART_SCORES * parts and queries >= 2 * parts * max(head_dim, 1):
        parts *= 2
    return written_out(value, parts) if parts > 1 else None


def _score_count(value: Value) -> int:
    return math.prod(value.shape[:-1]) * value.inputs[1].shape[-2]


def _fused(value: Value, target: Target) -> Value | None:
    """Return an `Attention` as primitives that the attention kernels run, if they can and should.

    No kernel takes float64, heads of symbolic width or very wide heads, or runs with too few buffer bindings.
    """
    op, traits = value.op, target.traits
    assert isinstance(op, Attention)
    (queries, value_dim), (keys, head_dim) = value.shape[-2:], value.inputs[1].shape[-2:]
    if value.dtype not in SINGLE_OR_LESS or traits.max_storage_buffers <= LARGE_INPUTS:
        return None
    if is_symbolic(head_dim) or is_symbolic(value_dim):  # The kernels are specialised for the head sizes.
        return None
    if not always_equal(keys, queries) and keys == 0:  # A count from data may be zero, but each query loads a key.
        return None
    decodes = max(head_dim, value_dim) <= MAX_HEAD_DIM
    # A sequence of just a few tokens uses the same kernel as longer ones, so that it needs no pipeline of its own.
    if decodes and upper_bound(queries) <= (FEW_QUERIES if upper_bound(keys) > FEW_QUERIES else 1):
        return _padded(DecodeAttention(**vars(op)), value, 4)

    preferred, scores = uses_coopmat(value.dtype, target), _score_count(value)
    for slices, coopmat in itertools.product((1, 2, 4), (preferred, False)):
        chunk = chunk_width(coopmat)
        if fitting_tilings(round_up(head_dim, chunk), round_up(ceil_div(value_dim, slices), chunk), coopmat, traits):
            at_full_speed = slices == 1 and coopmat == preferred
            if not at_full_speed and scores <= MAX_STORED_SCORES:
                return None
            factored = with_factored_mask(value)
            assert isinstance(factored.op, Attention)
            return _padded(factored.op, factored, chunk, slices)
    return None


def _padded(op: Attention, value: Value, chunk: int, slices: int = 1) -> Value:
    """Apply `op` to the operands of `value`, with heads padded to whole chunks, and V's divided into `slices`."""
    q, k, v, *extras = (narrow if (narrow := _before_widening(x)) is not None else x for x in value.inputs)
    batch, value_dim = value.shape[:-2], value.shape[-1]
    q, k = (placed(x, x.rank - 1, 0, round_up(x.shape[-1], chunk)) for x in (q, k))
    v = placed(v, v.rank - 1, 0, round_up(value_dim, slices * chunk))
    if slices == 1:
        output = op.of([q, k, v, *extras], value.dtype, batch)
    else:
        # Each slice is one more batch, and computes the scores again.
        sliced = ops.move_axis(ops.reshape(v, (*v.shape[:-1], slices, v.shape[-1] // slices)), -2, -3)
        q, k, *extras = (x if x.rank <= 2 else ops.unsqueeze(x, [-3]) for x in (q, k, *extras))
        output = op.of([q, k, sliced, *extras], value.dtype, (*batch, slices))
        output = ops.reshape(ops.move_axis(output, -3, -2), (*value.shape[:-1], v.shape[-1]))
    return ops.slice_axis(output, -1, 0, value_dim)


def _before_widening(value: Value) -> Value | None:
    """Return the float16 value that `value` is a float32 copy of, under any views. Kernels convert as they load."""
    if value.is_constant:
        return None
    if is_map(value, "cast"):
        return value.inputs[0] if (value.inputs[0].dtype, value.dtype) == (FLOAT16, FLOAT32) else None
    inner = _before_widening(value.inputs[0]) if isinstance(value.op, (Reshape, Transpose, Broadcast)) else None
    return None if inner is None else Value(FLOAT16, value.shape, value.op, (inner,))


@partition_rule(Attention, DecodeAttention)
def partition_attention(_: Attention, value: Value) -> Iterator[Partition]:
    """Partition the batches, and then the queries."""
    queries = value.rank - 2
    for axis in range(queries):
        yield independent(value, axis, [broadcast_axis(x, value, axis) for x in value.inputs])
    sliced = itertools.compress(value.inputs, has_query_axis(value))
    yield concatenated(value, queries, [value, *sliced], functools.partial(for_queries, value))
