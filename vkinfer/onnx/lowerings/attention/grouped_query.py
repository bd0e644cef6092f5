"""GroupQueryAttention, with which onnxruntime's exporters write the layers of language models."""

from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import INT32
from vkinfer.core.errors import ModelError, ShapeError, UnsupportedError
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.symbolic import always_equal, is_symbolic
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.onnx.lowerings.attention.dot_product import (
    attend,
    distances,
    extend,
    merge_heads,
    split_heads,
    write_cache,
)
from vkinfer.onnx.lowerings.attention.rotary import angles, rotate
from vkinfer.onnx.lowerings.operands import check_choice, check_rank, check_shape, scalar
from vkinfer.ops import Value
from vkinfer.ops.kv_cache import MAX_COMPACTED, compact_kv


def _cleared(cache: Value, filled: Value) -> Value:
    """Zero the places that hold no token. They may never have been written, and no mask hides a NaN."""
    return ops.where(ops.positions(cache.shape, 2) < filled, cache, 0)


def _grown(past: Value | None, new: Value, capacity: int, start: Value) -> Value:
    """Return a cache of `capacity` tokens: the past, with `new` written from `start` on."""
    if past is None:
        past = ops.slice_axis(new, 2, 0, 0)
    return write_cache(_cleared(ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2])]), start), new, start)


def _all_are(lengths: Value, length: int) -> bool:
    """Tell whether the trace knows that no sequence is padded, as when the mask is made of ones in the graph."""
    is_known = lengths.is_constant or isinstance(lengths.op, ShapeTensor)
    return is_known and all(always_equal(each, length) for each in lengths.numpy().ravel().tolist())


class _Seen(NamedTuple):
    """What queries attend to: how far each key lies ahead of each, and which places hold a token, if not all do."""

    key: Value
    value: Value
    present: list[Value]
    ahead: Value
    held: Value | None


class _Step(NamedTuple):
    """The number of new tokens, and as [batch, 1, 1, 1] the positions of each sequence's first and last one."""

    tokens: int
    start: Value
    last: Value

    def in_order(self, keys: int) -> tuple[Value, Value]:
        """Return `ahead` and `held` for keys that each stand at their position."""
        places = ops.positions((1, keys), 1)
        return distances(self.tokens, keys, self.start), places <= self.last

    def after_a_gap(self, earlier: int, filled: Value) -> tuple[Value, Value]:
        """Return `ahead` and `held` for new tokens after `earlier` places, of which the first are `filled`."""
        places = ops.positions((1, earlier + self.tokens), 1)
        is_new = places >= earlier
        key_positions = places + self.start - ops.where(is_new, earlier, filled)
        ahead = key_positions - (self.start + ops.positions((self.tokens, 1), 0))
        return ahead, ops.where(is_new, key_positions <= self.last, places < filled)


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
    step: _Step,
    capacity: int,
    *,
    in_order: bool,
) -> _Seen:
    """Attend over a cache of all tokens. With `in_order`, each key must stand at its position."""
    batch, _, tokens, width = key.shape
    earlier = 0 if past_key is None else past_key.shape[2]
    grows = capacity == earlier + tokens
    if grows and _all_are(step.last, capacity - 1):
        key, value = extend(past_key, past_value, key, value)
        return _Seen(key, value, [key, value], distances(tokens, capacity, earlier), None)
    if grows and not in_order and width % 4 == 0 and tokens <= MAX_COMPACTED:
        # The new tokens go after the past, which lets a cache grow in place, and move to `start` only at the end.
        key, value = extend(past_key, past_value, key, value)
        start = ops.minimum(step.start, earlier)
        present = [compact_kv(x, earlier, ops.reshape(start, (batch,))) for x in (key, value)]
        return _Seen(key, value, present, *step.after_a_gap(earlier, start))
    key, value = (_grown(*pair, capacity, step.start) for pair in ((past_key, key), (past_value, value)))
    return _Seen(key, value, [key, value], *step.in_order(capacity))


def _borrowed(past_key: Value | None, past_value: Value | None, step: _Step, capacity: int | None) -> _Seen:
    """Attend over the cache of another layer, which holds this step's tokens already."""
    if capacity is None:
        raise UnsupportedError("an empty key and value are not supported with sliding_window_cache")
    if past_key is None or past_value is None or capacity != past_key.shape[2]:
        raise ShapeError("with an empty key and value, the past must hold all of total_sequence_length")
    if _all_are(step.last, capacity - 1):
        ahead = distances(step.tokens, capacity, capacity - step.tokens)
        return _Seen(past_key, past_value, [past_key, past_value], ahead, None)
    present = [_cleared(past, step.last + 1) for past in (past_key, past_value)]
    return _Seen(past_key, past_value, present, *step.in_order(capacity))


def _sliding(past_key: Value, past_value: Value, key: Value, value: Value, step: _Step, window: int) -> _Seen:
    """Attend over a cache that keeps its size. When it is full, it drops all but what the next token needs."""
    start, capacity = step.start, past_key.shape[2]
    at_once = capacity - window + 1

    def dropped(length: Value) -> Value:
        return (ops.maximum(length - capacity, 0) + (at_once - 1)) / at_once * at_once

    filled = start - dropped(start)
    key, value = extend(_cleared(past_key, filled), _cleared(past_value, filled), key, value)
    kept = ops.positions(past_key.shape, 2) + dropped(step.last + 1)
    rows = ops.broadcast_to(ops.where(kept < start, kept - dropped(start), kept - start + capacity), past_key.shape)
    present = [ops.take_along_axis(x, rows, 2) for x in (key, value)]
    return _Seen(key, value, present, *step.after_a_gap(capacity, filled))


def _rotary_positions(position_ids: Value | None, step: _Step, total: Value) -> Value:
    """Return [batch, tokens]. On a first prompt, all sequences count on from the first of `position_ids`."""
    batch, tokens = step.start.shape[0], step.tokens
    offsets = ops.positions([tokens], 0)
    if position_ids is None:
        return ops.reshape(step.start, (batch, 1)) + offsets
    check_rank(position_ids, "position_ids", 2)
    if position_ids.shape[0] not in (1, batch) or position_ids.shape[1] < tokens:
        raise ShapeError(f"position_ids has shape {list(position_ids.shape)}, but the query has {[batch, tokens]}")
    rows, flat = position_ids.shape[0], ops.reshape(position_ids, (position_ids.size,))
    given = ops.reshape(ops.slice_axis(flat, 0, 0, rows * tokens), (rows, tokens))
    counted = ops.slice_axis(flat, 0, 0, 1) + ops.cast(offsets, flat.dtype)
    return ops.where(ops.equal(scalar(total, "total_sequence_length"), tokens), counted, given)


def _visible(seen: _Seen, tokens: int, causal: int, window: int) -> Value | None:
    """Return which of the keys that the cache holds each query may see, or None for all."""
    if window > 0:
        return (seen.ahead <= 0) & (seen.ahead > -window)
    return seen.ahead <= 0 if causal and tokens != 1 else None


def _zero_in_empty_windows(output: Value, seen: _Seen, step: _Step, window: int) -> Value:
    """Give zeros to the queries that see no key: all with a window of zero, and those far into a prompt's padding."""
    if window == 0:
        return ops.full(output.shape, 0, output.dtype)
    if window < 0 or seen.held is None or step.tokens == 1:
        return output
    past_the_end = ops.squeeze(step.start - step.last, [3]) + ops.positions((step.tokens, 1), 0)
    return ops.where(past_the_end >= window, 0, output)


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, key_heads: int) -> list[Value]:
    """Return queries, keys and values as [batch, heads, tokens, width]. The last two may have no tokens."""
    if k is None or v is None:
        packed = split_heads(q, heads + 2 * key_heads, "a query without keys")
        return list(ops.split(packed, [heads, key_heads, key_heads], 1))
    parts = [split_heads(q, heads, "query"), split_heads(k, key_heads, "key"), split_heads(v, key_heads, "value")]
    if k.shape[1] not in (q.shape[1], 0):
        raise ShapeError(f"key has {k.shape[1]} tokens, but must have the query's {q.shape[1]}, or none")
    return parts


def _lengths(last_positions: Value, capacity: int | None) -> Value:
    """Return the sequences' lengths as [batch, 1, 1, 1]. Those that follow from shapes stay known to the trace."""
    lengths = ops.reshape(ops.cast(last_positions, INT32), (last_positions.size, 1, 1, 1)) + 1
    if capacity is None or isinstance(lengths.op, ShapeTensor) or (lengths.is_constant and is_symbolic(capacity)):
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
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value]:
    if head_sink is not None or smooth_softmax == 1:
        raise UnsupportedError("head_sink and smooth_softmax are not supported")
    if k_scale is not None or v_scale is not None or kv_cache_bit_width or {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError("a quantised cache is not supported")
    if qk_output:
        raise UnsupportedError("qk_output is not supported")
    check_choice("causal", causal, (0, 1))
    if not causal and local_window_size != -1:
        raise ModelError(f"local_window_size is {local_window_size}, but must be -1 when causal is 0")
    query, key, value = _heads(q, k, v, num_heads, kv_num_heads)
    query = _normalized(query, q_norm_weight, "q_norm_weight", q_norm_epsilon or qk_norm_epsilon)
    key = _normalized(key, k_norm_weight, "k_norm_weight", k_norm_epsilon or qk_norm_epsilon)
    batch, _, tokens, _ = query.shape
    borrows = key.shape[2] != tokens
    if last_positions.size != batch:
        raise ShapeError(f"seqlens_k has shape {list(last_positions.shape)}, but the batch has {batch} sequences")
    for past in (past_key, past_value):
        if past is not None:
            check_rank(past, "the past state", 4)
    capacity = None if sliding_window_cache else _capacity(total_sequence_length, past_key)
    lengths = _lengths(last_positions, capacity)
    # A prompt that is padded on the right is shorter than its tokens, and starts at zero.
    step = _Step(tokens, ops.maximum(lengths - tokens, 0), ops.maximum(lengths - 1, 0))

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        cos, sin = angles(cos_cache, sin_cache, _rotary_positions(position_ids, step, total_sequence_length))
        query = rotate(query, cos, sin, rotary_interleaved)
        key = key if borrows else rotate(key, cos, sin, rotary_interleaved)

    if borrows:
        seen = _borrowed(past_key, past_value, step, capacity)
    elif capacity is None:
        if past_key is None or past_value is None or not 0 < local_window_size <= past_key.shape[2]:
            raise ShapeError(
                f"sliding_window_cache needs a past that holds the local_window_size of {local_window_size}"
            )
        if attention_bias is not None:
            raise UnsupportedError("attention_bias is not supported with sliding_window_cache")
        seen = _sliding(past_key, past_value, key, value, step, local_window_size)
    else:
        seen = _whole(past_key, past_value, key, value, step, capacity, in_order=attention_bias is not None)
    bias = attention_bias
    if bias is not None:
        check_rank(bias, "attention_bias", 4)
        bias = ops.pad(bias, [(0, 0)] * 3 + [(0, seen.key.shape[2] - bias.shape[3])])
    visible = _visible(seen, tokens, causal, local_window_size)
    result = attend(
        query, seen.key, seen.value, bias, visible=visible, held=seen.held, scale=scale or None, softcap=softcap
    )
    output = merge_heads(ops.cast(result.output, q.dtype))
    return _zero_in_empty_windows(output, seen, step, local_window_size), seen.present[0], seen.present[1]
