"""GroupQueryAttention, with which onnxruntime's exporters write the layers of language models."""

from vkinfer import ops
from vkinfer.core.dtypes import INT32, accumulator
from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.core.measures import Measures
from vkinfer.core.sizes import same
from vkinfer.onnx.lowerings.dot_product import (
    additive,
    attend,
    combined,
    distances,
    extend,
    merge_heads,
    split_heads,
    write_cache,
)
from vkinfer.onnx.lowerings.operands import check_rank, scalar
from vkinfer.onnx.lowerings.rotary import angles, rotate
from vkinfer.onnx.registry import lowering
from vkinfer.ops import Value
from vkinfer.ops.caches import MOST_SETTLED, settle


def _grown(past: Value | None, new: Value, capacity: int, start: Value) -> Value:
    """Return a cache of `capacity` tokens: the past, with `new` written from `start` on."""
    if past is None:
        past = ops.slice_axis(new, 2, 0, 0)
    return write_cache(ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2])]), new, start)


def _all_are(starts: Value, place: int) -> bool:
    """Tell whether the trace knows that no sequence is padded, as when the mask is made of ones in the graph."""
    is_known = starts.is_constant or isinstance(starts.op, Measures)
    return is_known and all(same(start, place) for start in starts.numpy().ravel().tolist())


@lowering("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    if head_sink is not None or smooth_softmax == 1:
        raise UnsupportedError("head_sink and smooth_softmax are not supported")
    if k is None or v is None:
        packed = split_heads(q, num_heads + 2 * kv_num_heads, "a query without keys")
        query, key, value = ops.split(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query = split_heads(q, num_heads, "query")
        key, value = split_heads(k, kv_num_heads, "key"), split_heads(v, kv_num_heads, "value")
    batch, _, tokens, _ = query.shape
    if last_positions.size != batch:
        raise ShapeError(f"seqlens_k has shape {list(last_positions.shape)}, but the batch has {batch} sequences")
    # A prompt that is padded on the right is shorter than its tokens, and starts at zero.
    lengths = ops.reshape(ops.cast(last_positions, INT32), (batch, 1, 1, 1)) + 1
    start = ops.maximum(lengths - tokens, 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            position_ids = ops.reshape(start, (batch, 1)) + ops.positions([tokens], 0)
        cos, sin = angles(cos_cache, sin_cache, position_ids)
        query, key = rotate(query, cos, sin, rotary_interleaved), rotate(key, cos, sin, rotary_interleaved)

    for past in (past_key, past_value):
        if past is not None:
            check_rank(past, "the past state", 4)
    # Reading the capacity, not the total length, lets one plan serve every step over a preallocated cache.
    total = scalar(total_sequence_length, "total_sequence_length")
    capacity = ops.maximum(total, 0 if past_key is None else past_key.shape[2]).numpy().item()
    earlier = 0 if past_key is None else past_key.shape[2]
    grows = capacity == earlier + tokens
    if grows and _all_are(start, earlier):
        key, value = present = list(extend(past_key, past_value, key, value))
        ahead = distances(tokens, capacity, earlier)
        allowed = ops.constant(True) if tokens == 1 else ahead <= 0
    elif grows and attention_bias is None and key.shape[3] % 4 == 0 and tokens <= MOST_SETTLED:
        # The new tokens go after the past, which lets a cache grow in place, and move to `start` only at the end.
        key, value = extend(past_key, past_value, key, value)
        start, places = ops.minimum(start, earlier), ops.positions((1, capacity), 1)
        present = [settle(x, earlier, ops.reshape(start, (batch,))) for x in (key, value)]
        ahead = ops.where(places < earlier, distances(tokens, capacity, start), distances(tokens, capacity, earlier))
        allowed = (ahead <= 0) & ((places < start) | (places >= earlier))
    else:
        key, value = present = [_grown(*pair, capacity, start) for pair in ((past_key, key), (past_value, value))]
        ahead = distances(tokens, capacity, start)
        allowed = ahead <= 0
    if local_window_size > 0:
        allowed = allowed & (ahead > -local_window_size)
    masks = [additive(allowed, accumulator(q.dtype))] if allowed.rank else []
    if attention_bias is not None:
        check_rank(attention_bias, "attention_bias", 4)
        bias = ops.pad(attention_bias, [(0, 0)] * 3 + [(0, capacity - attention_bias.shape[3])])
        masks.append(ops.cast(bias, accumulator(q.dtype)))
    result = attend(query, key, value, combined(masks), scale=scale or None, softcap=softcap)
    return merge_heads(ops.cast(result.output, q.dtype)), present[0], present[1]
