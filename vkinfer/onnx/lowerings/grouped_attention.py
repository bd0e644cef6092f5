"""GroupQueryAttention, with which onnxruntime's exporters write the layers of language models."""

from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import INT32, accumulator
from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.core.measures import Measures
from vkinfer.core.sizes import same, varies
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
from vkinfer.onnx.lowerings.operands import check_rank, check_shape, scalar
from vkinfer.onnx.lowerings.rotary import angles, rotate
from vkinfer.onnx.registry import MICROSOFT, lowering
from vkinfer.ops import Value
from vkinfer.ops.caches import MOST_SETTLED, settle


def _cleared(cache: Value, filled: Value) -> Value:
    """Zero the places that hold no token. They may never have been written, and no mask hides a NaN."""
    return ops.where(ops.positions(cache.shape, 2) < filled, cache, 0)


def _grown(past: Value | None, new: Value, capacity: int, start: Value) -> Value:
    """Return a cache of `capacity` tokens: the past, with `new` written from `start` on."""
    if past is None:
        past = ops.slice_axis(new, 2, 0, 0)
    return write_cache(_cleared(ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2])]), start), new, start)


def _all_are(starts: Value, place: int) -> bool:
    """Tell whether the trace knows that no sequence is padded, as when the mask is made of ones in the graph."""
    is_known = starts.is_constant or isinstance(starts.op, Measures)
    return is_known and all(same(start, place) for start in starts.numpy().ravel().tolist())


class _Seen(NamedTuple):
    """What queries attend to: how far each key lies ahead of each, and whether they may see it."""

    key: Value
    value: Value
    present: list[Value]
    ahead: Value
    allowed: Value


def _after_a_gap(tokens: int, earlier: int, filled: Value) -> tuple[Value, Value]:
    """Return `ahead` and `allowed` for new tokens after `earlier` places, of which the first are `filled`."""
    keys = earlier + tokens
    places = ops.positions((1, keys), 1)
    ahead = ops.where(places < earlier, distances(tokens, keys, filled), distances(tokens, keys, earlier))
    return ahead, (ahead <= 0) & ((places < filled) | (places >= earlier))


def _capacity(total: Value, past_key: Value | None) -> int:
    """Reading this, and not the total length, lets one plan serve every step over a preallocated cache."""
    earlier = 0 if past_key is None else past_key.shape[2]
    capacity: int = ops.maximum(scalar(total, "total_sequence_length"), earlier).numpy().item()
    return capacity


def _whole(
    past_key: Value | None,
    past_value: Value | None,
    key: Value,
    value: Value,
    start: Value,
    capacity: int,
    *,
    in_order: bool,
) -> _Seen:
    """Attend over a cache of all tokens. With `in_order`, each key must stand at its position."""
    batch, _, tokens, width = key.shape
    earlier = 0 if past_key is None else past_key.shape[2]
    grows = capacity == earlier + tokens
    if grows and _all_are(start, earlier):
        key, value = extend(past_key, past_value, key, value)
        ahead = distances(tokens, capacity, earlier)
        return _Seen(key, value, [key, value], ahead, ops.constant(True) if tokens == 1 else ahead <= 0)
    if grows and not in_order and width % 4 == 0 and tokens <= MOST_SETTLED:
        # The new tokens go after the past, which lets a cache grow in place, and move to `start` only at the end.
        key, value = extend(past_key, past_value, key, value)
        start = ops.minimum(start, earlier)
        present = [settle(x, earlier, ops.reshape(start, (batch,))) for x in (key, value)]
        return _Seen(key, value, present, *_after_a_gap(tokens, earlier, start))
    key, value = (_grown(*pair, capacity, start) for pair in ((past_key, key), (past_value, value)))
    ahead = distances(tokens, capacity, start)
    return _Seen(key, value, [key, value], ahead, ahead <= 0)


def _sliding(
    past_key: Value, past_value: Value, key: Value, value: Value, start: Value, end: Value, window: int
) -> _Seen:
    """Attend over a cache that keeps its size. When it is full, it drops all but what the next token needs."""
    tokens, capacity = key.shape[2], past_key.shape[2]
    step = capacity - window + 1

    def dropped(length: Value) -> Value:
        return (ops.maximum(length - capacity, 0) + (step - 1)) / step * step

    filled = start - dropped(start)
    key, value = extend(_cleared(past_key, filled), _cleared(past_value, filled), key, value)
    kept = ops.positions(past_key.shape, 2) + dropped(end)
    rows = ops.broadcast_to(ops.where(kept < start, kept - dropped(start), kept - start + capacity), past_key.shape)
    present = [ops.take_along_axis(x, rows, 2) for x in (key, value)]
    return _Seen(key, value, present, *_after_a_gap(tokens, capacity, filled))


def _lengths(last_positions: Value, capacity: int | None) -> Value:
    """Return the sequences' lengths as [batch, 1, 1, 1]. Those that follow from shapes stay known to the trace."""
    lengths = ops.reshape(ops.cast(last_positions, INT32), (last_positions.size, 1, 1, 1)) + 1
    if capacity is None or isinstance(lengths.op, Measures) or (lengths.is_constant and varies(capacity)):
        return lengths
    return ops.locate(lengths, capacity + 1, wraps=False, name="the length (seqlens_k + 1)")


def _normalized(x: Value, weight: Value | None, name: str, epsilon: float) -> Value:
    if weight is None:
        return x
    check_shape(weight, name, x.shape[3:])
    return ops.normalize(x, 3, epsilon, center=False) * weight


@lowering("GroupQueryAttention", domain=MICROSOFT)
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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    if head_sink is not None or smooth_softmax == 1:
        raise UnsupportedError("head_sink and smooth_softmax are not supported")
    if k_scale is not None or v_scale is not None:
        raise UnsupportedError("a quantised cache is not supported")
    if k is None or v is None:
        packed = split_heads(q, num_heads + 2 * kv_num_heads, "a query without keys")
        query, key, value = ops.split(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query = split_heads(q, num_heads, "query")
        key, value = split_heads(k, kv_num_heads, "key"), split_heads(v, kv_num_heads, "value")
    query = _normalized(query, q_norm_weight, "q_norm_weight", q_norm_epsilon or qk_norm_epsilon)
    key = _normalized(key, k_norm_weight, "k_norm_weight", k_norm_epsilon or qk_norm_epsilon)
    batch, _, tokens, _ = query.shape
    if last_positions.size != batch:
        raise ShapeError(f"seqlens_k has shape {list(last_positions.shape)}, but the batch has {batch} sequences")
    for past in (past_key, past_value):
        if past is not None:
            check_rank(past, "the past state", 4)
    capacity = None if sliding_window_cache else _capacity(total_sequence_length, past_key)
    lengths = _lengths(last_positions, capacity)
    # A prompt that is padded on the right is shorter than its tokens, and starts at zero.
    start = ops.maximum(lengths - tokens, 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            position_ids = ops.reshape(start, (batch, 1)) + ops.positions([tokens], 0)
        cos, sin = angles(cos_cache, sin_cache, position_ids)
        query, key = rotate(query, cos, sin, rotary_interleaved), rotate(key, cos, sin, rotary_interleaved)

    if capacity is None:
        if past_key is None or past_value is None or not 0 < local_window_size <= past_key.shape[2]:
            raise ShapeError(
                f"sliding_window_cache needs a past that holds the local_window_size of {local_window_size}"
            )
        if attention_bias is not None:
            raise UnsupportedError("attention_bias is not supported with sliding_window_cache")
        seen = _sliding(past_key, past_value, key, value, start, lengths, local_window_size)
    else:
        seen = _whole(past_key, past_value, key, value, start, capacity, in_order=attention_bias is not None)
    key, value, present, ahead, allowed = seen
    if local_window_size > 0:
        allowed = allowed & (ahead > -local_window_size)
    masks = [additive(allowed, accumulator(q.dtype))] if allowed.rank else []
    if attention_bias is not None:
        check_rank(attention_bias, "attention_bias", 4)
        bias = ops.pad(attention_bias, [(0, 0)] * 3 + [(0, key.shape[2] - attention_bias.shape[3])])
        masks.append(ops.cast(bias, accumulator(q.dtype)))
    result = attend(query, key, value, combined(masks), scale=scale or None, softcap=softcap)
    return merge_heads(ops.cast(result.output, q.dtype)), present[0], present[1]
