"""The standard Attention operator."""

import math

from vkinfer import ops
from vkinfer.core.dtypes import BOOL, INT32, DType, accumulator
from vkinfer.core.errors import ModelError
from vkinfer.onnx.ir.registry import lowering
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.ops import Value
from vkinfer.ops.attention.dot_product import attend, merge_heads, split_heads
from vkinfer.ops.attention.masks import additive_mask, relative_positions, sum_masks
from vkinfer.ops.checks import check_rank, check_shape
from vkinfer.ops.kv_cache import append_kv


def _heads(x: Value, count: int | None, name: str, attribute: str) -> Value:
    check_rank(x, name, 3, 4)
    if x.rank == 4:
        return x
    if count is None:
        raise ModelError(f"{attribute} must be given when {name} has three axes")
    return split_heads(x, count, name)


def _explicit_mask(mask: Value, keys: int, dtype: DType) -> Value:
    """Make `attn_mask` additive. If it is shorter than the keys, the keys past its end are masked out."""
    mask = additive_mask(mask, dtype) if mask.dtype == BOOL else ops.cast(mask, dtype)
    if mask.rank == 0 or mask.shape[-1] >= keys:
        return mask
    return ops.pad(mask, [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])], -math.inf)


@lowering("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # the softmax is always taken in float32, or in float64 for such inputs
) -> tuple[Value, ...]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if min(left_window_size, right_window_size) < -1:
        raise ModelError(f"window sizes {left_window_size} and {right_window_size} must be -1 or more")
    query = _heads(q, q_num_heads, "Q", "q_num_heads")
    new_key = _heads(k, kv_num_heads, "K", "kv_num_heads")
    key, value = append_kv(past_key, past_value, new_key, _heads(v, kv_num_heads, "V", "kv_num_heads"))
    batch, queries, keys, dtype = query.shape[0], query.shape[2], key.shape[2], accumulator(q.dtype)

    masks = [] if attn_mask is None else [_explicit_mask(attn_mask, keys, dtype)]
    offset: Value | int = keys - new_key.shape[2]
    held = None
    if nonpad_kv_seqlen is not None:
        check_shape(nonpad_kv_seqlen, "nonpad_kv_seqlen", [batch])
        lengths = ops.reshape(ops.cast(nonpad_kv_seqlen, INT32), (batch, 1, 1, 1))
        held = ops.positions([keys], 0) < lengths
        if past_key is None:
            offset = lengths - queries
    right_window = 0 if is_causal else right_window_size
    if right_window >= 0:
        masks.append(
            additive_mask(relative_positions(queries, keys, offset) <= min(right_window, queries + keys), dtype)
        )
    if left_window_size >= 0:
        masks.append(
            additive_mask(relative_positions(queries, keys, offset) >= -min(left_window_size, queries + keys), dtype)
        )

    may_hide_all = attn_mask is not None or nonpad_kv_seqlen is not None or left_window_size >= 0
    result = attend(
        query, key, value, sum_masks(masks), held=held, scale=scale, softcap=softcap, guard_empty_rows=may_hide_all
    )
    output = ops.cast(result.output, q.dtype)
    intermediate = (result.scores, result.capped, result.masked, result.weights)[qk_matmul_output_mode]
    return merge_heads(output) if q.rank == 3 else output, key, value, ops.cast(intermediate, q.dtype)
