"""Rotary position embeddings."""

from vkinfer import ops
from vkinfer.core.dtypes import INT32
from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.onnx.lowerings.attention.dot_product import merge_heads, split_heads
from vkinfer.onnx.lowerings.operands import check_broadcasts, check_rank, check_shape
from vkinfer.ops import Value


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate the leading features of [batch, heads, tokens, width] in pairs, by angles [batch, tokens, pairs]."""
    check_rank(cos, "the cosines", 3)
    check_shape(sin, "the sines", cos.shape)
    batch, heads, tokens, width = x.shape
    pairs = cos.shape[2]
    check_broadcasts(cos, "the cosines", (batch, tokens, pairs))
    if 2 * pairs > width:
        raise ShapeError(f"{pairs} angles rotate {2 * pairs} features, but a head has {width}")
    # An empty part would need its exact shape, and so a plan for each number of tokens.
    turning, *resting = ops.split(x, [2 * pairs, width - 2 * pairs], 3) if 2 * pairs < width else [x]
    # With an axis for the two members of a pair, each one's partner is a view, and the rotation is one kernel.
    member_axis = 4 if interleaved else 3
    members = ops.reshape(turning, (batch, heads, tokens, *((pairs, 2) if interleaved else (2, pairs))))
    members, partners = ops.widen(members), ops.widen(ops.flip(members, [member_axis]))
    cos, sin = (ops.unsqueeze(ops.cast(table, members.dtype), [1, member_axis]) for table in (cos, sin))
    signs = ops.constant([-1, 1] if interleaved else [[-1], [1]], members.dtype)
    turned = members * cos + partners * sin * signs
    return ops.concat([ops.reshape(ops.cast(turned, x.dtype), turning.shape), *resting], 3)


def angles(cos_cache: Value, sin_cache: Value, positions: Value) -> tuple[Value, Value]:
    """Look up the cosines and sines for positions [batch, tokens]."""
    check_rank(cos_cache, "cos_cache", 2)
    check_rank(positions, "position_ids", 2)
    return ops.take(cos_cache, positions, checked=True), ops.take(sin_cache, positions, checked=True)


@lowering("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    check_rank(x, "input", 3, 4)
    heads = split_heads(x, num_heads, "input") if x.rank == 3 else x
    cos, sin = (cos_cache, sin_cache) if position_ids is None else angles(cos_cache, sin_cache, position_ids)
    check_rank(cos, "cos_cache", 3)
    rotated = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[2] != rotated:
        raise ShapeError(f"cos_cache has {cos.shape[2]} angles for each position, but {rotated} features rotate")
    result = rotate(heads, cos, sin, interleaved)
    return merge_heads(result) if x.rank == 3 else result


@lowering("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # onnxruntime accepts it and does not use it
) -> Value:
    if is_packed_batching:
        raise UnsupportedError("is_packed_batching is not supported")
    check_rank(x, "input", 3, 4)
    check_rank(cos_cache, "cos_cache", 2)
    if position_ids.rank < 2 and position_ids.size == 1:  # the position of the first token
        position_ids = ops.cast(position_ids, INT32) + ops.positions((1, x.shape[-2]), 1)
    if rotary_embedding_dim:
        cos_cache, sin_cache = (
            ops.slice_axis(cache, 1, 0, rotary_embedding_dim // 2) for cache in (cos_cache, sin_cache)
        )
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // max(2 * cos_cache.shape[1], 1),
        rotary_embedding_dim=rotary_embedding_dim,
    )
