"""One decoder step of attention over a KV cache, for a batch whose sequences may differ in length.

A cache is [batch, heads, capacity, width]. Each sequence's tokens are at its start, and the entries after them may hold
anything, NaN included. A step takes three calls: `StepPositions.from_lengths`; then `update_full_cache`,
`update_sliding_cache` or `read_shared_cache`; then `attend_to_cache`.
"""

from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.symbolic import always_equal
from vkinfer.ops import Value
from vkinfer.ops.attention.dot_product import attend, merge_heads
from vkinfer.ops.attention.masks import relative_positions
from vkinfer.ops.kv_cache import MAX_COMPACTED, append_kv, compact_kv, write_kv, zero_unused


class StepPositions(NamedTuple):
    """Where a step's new tokens lie in their sequences."""

    tokens: int
    """The number of new tokens, padding included."""
    start: Value
    """The position of each sequence's first new token, as int32 [batch, 1, 1, 1]."""
    last: Value
    """The position of each sequence's last token that is not padding, in the same form."""

    @classmethod
    def from_lengths(cls, tokens: int, lengths: Value) -> "StepPositions":
        """Work the positions out from each sequence's length after the step, as int32 [batch, 1, 1, 1]."""
        # A prompt that is padded on the right has a length below `tokens`, and starts at zero.
        return cls(tokens, ops.maximum(lengths - tokens, 0), ops.maximum(lengths - 1, 0))


class CacheUpdate(NamedTuple):
    """The keys and values that a step attends to, and the cache that it leaves for the next step."""

    key: Value
    value: Value
    present: list[Value]
    """The keys and the values to pass to the next step as its past."""
    relative: Value
    """Each key's position in its sequence minus each query's."""
    held: Value | None
    """Which entries of `key` and `value` hold a token, as [batch, 1, 1, keys], or None if all do."""


def _contiguous_layout(step: StepPositions, keys: int) -> tuple[Value, Value]:
    """Return `relative` and `held` for a cache in which each key's index is its position in the sequence."""
    indices = ops.positions((1, keys), 1)
    return relative_positions(step.tokens, keys, step.start), indices <= step.last


def _appended_layout(step: StepPositions, past_length: int, filled: Value) -> tuple[Value, Value]:
    """Return `relative` and `held` for new tokens that follow `past_length` entries, of which `filled` hold a token."""
    indices = ops.positions((1, past_length + step.tokens), 1)
    is_new = indices >= past_length
    key_positions = indices + step.start - ops.where(is_new, past_length, filled)
    relative = key_positions - (step.start + ops.positions((step.tokens, 1), 0))
    return relative, ops.where(is_new, key_positions <= step.last, indices < filled)


def _known_to_equal(values: Value, number: int) -> bool:
    """Tell whether every element is known to equal `number` at trace time, without reading anything back.

    That shows a batch to have no padding, for example when the graph derives its lengths from a mask of ones.
    """
    is_known = values.is_constant or isinstance(values.op, ShapeTensor)
    return is_known and all(always_equal(each, number) for each in values.numpy().ravel().tolist())


def _resize_and_write(past: Value | None, new: Value, capacity: int, start: Value) -> Value:
    """Return a cache of `capacity` entries: the past up to `start`, then `new`, then zeros."""
    if past is None:
        past = ops.slice_axis(new, 2, 0, 0)
    return write_kv(zero_unused(ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2])]), start), new, start)


def update_full_cache(
    past_key: Value | None,
    past_value: Value | None,
    key: Value,
    value: Value,
    step: StepPositions,
    capacity: int,
    *,
    contiguous: bool = False,
) -> CacheUpdate:
    """Add the new keys and values to a cache that keeps every token, and has `capacity` entries afterwards.

    With `contiguous`, each attended key's index equals its position, which a bias indexed by position needs.
    """
    batch, _, tokens, width = key.shape
    past_length = 0 if past_key is None else past_key.shape[2]
    grows = capacity == past_length + tokens
    if grows and _known_to_equal(step.last, capacity - 1):
        key, value = append_kv(past_key, past_value, key, value)
        return CacheUpdate(key, value, [key, value], relative_positions(tokens, capacity, past_length), None)
    if grows and not contiguous and width % 4 == 0 and tokens <= MAX_COMPACTED:
        # Appending lets the cache grow in place, but leaves a gap after a sequence that is padded. Attention masks the
        # gap out, and the cache is compacted afterwards.
        key, value = append_kv(past_key, past_value, key, value)
        start = ops.minimum(step.start, past_length)
        present = [compact_kv(x, past_length, ops.reshape(start, (batch,))) for x in (key, value)]
        return CacheUpdate(key, value, present, *_appended_layout(step, past_length, start))
    key, value = (_resize_and_write(*pair, capacity, step.start) for pair in ((past_key, key), (past_value, value)))
    return CacheUpdate(key, value, [key, value], *_contiguous_layout(step, capacity))


def update_sliding_cache(
    past_key: Value, past_value: Value, key: Value, value: Value, step: StepPositions, window: int
) -> CacheUpdate:
    """Add the new keys and values to a cache of fixed capacity, which must be at least `window`.

    Whenever the cache is full, it evicts all but the `window - 1` tokens that the next token still attends to.
    """
    start, capacity = step.start, past_key.shape[2]
    per_eviction = capacity - window + 1

    def evicted(length: Value) -> Value:
        """Return how many tokens of a sequence of this length have left the cache."""
        return (ops.maximum(length - capacity, 0) + (per_eviction - 1)) / per_eviction * per_eviction

    filled = start - evicted(start)
    key, value = append_kv(zero_unused(past_key, filled), zero_unused(past_value, filled), key, value)
    kept = ops.positions(past_key.shape, 2) + evicted(step.last + 1)
    rows = ops.broadcast_to(ops.where(kept < start, kept - evicted(start), kept - start + capacity), past_key.shape)
    present = [ops.take_along_axis(x, rows, 2) for x in (key, value)]
    return CacheUpdate(key, value, present, *_appended_layout(step, capacity, filled))


def read_shared_cache(past_key: Value, past_value: Value, step: StepPositions, capacity: int) -> CacheUpdate:
    """Use another layer's cache, which has `capacity` entries and already holds this step's tokens."""
    if _known_to_equal(step.last, capacity - 1):
        relative = relative_positions(step.tokens, capacity, capacity - step.tokens)
        return CacheUpdate(past_key, past_value, [past_key, past_value], relative, None)
    present = [zero_unused(past, step.last + 1) for past in (past_key, past_value)]
    return CacheUpdate(past_key, past_value, present, *_contiguous_layout(step, capacity))


def _visible_keys(cache: CacheUpdate, tokens: int, causal: bool, window: int) -> Value | None:
    """Return which keys each query may attend to, or None for all that the cache holds."""
    if window > 0:
        return (cache.relative <= 0) & (cache.relative > -window)
    return cache.relative <= 0 if causal and tokens != 1 else None


def _zero_empty_windows(output: Value, cache: CacheUpdate, step: StepPositions, window: int) -> Value:
    """Zero the output of each query whose window holds no key, which would otherwise be NaN.

    That is every query if the window is zero, and otherwise those that lie a whole window into a prompt's padding.
    """
    if window == 0:
        return ops.full(output.shape, 0, output.dtype)
    if window < 0 or cache.held is None or step.tokens == 1:
        return output
    past_the_end = ops.squeeze(step.start - step.last, [3]) + ops.positions((step.tokens, 1), 0)
    return ops.where(past_the_end >= window, 0, output)


def attend_to_cache(
    query: Value,
    cache: CacheUpdate,
    step: StepPositions,
    bias: Value | None = None,
    *,
    causal: bool = True,
    window: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Value:
    """Attend from `query` [batch, heads, tokens, width]. Return [batch, tokens, heads * width] in the query's dtype.

    With a `window` that is not negative, a query attends to that many keys, of which its own is the last. `bias` is
    added to the scores. `scale` and `softcap` are as for `attend`.
    """
    visible = _visible_keys(cache, step.tokens, causal, window)
    result = attend(query, cache.key, cache.value, bias, visible=visible, held=cache.held, scale=scale, softcap=softcap)
    return _zero_empty_windows(merge_heads(ops.cast(result.output, query.dtype)), cache, step, window)
