"""RotaryEmbedding, in the standard domain and in onnxruntime's."""

from vkinfer import ops
from vkinfer.core.dtypes import INT32
from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.onnx.ir.registry import MICROSOFT, lowering
from vkinfer.ops import Value
from vkinfer.ops.attention.dot_product import merge_heads, split_heads
from vkinfer.ops.attention.rotary import look_up_angles, rotate
from vkinfer.ops.checks import check_rank


def cached_angles(cos_cache: Value, sin_cache: Value, position_ids: Value) -> tuple[Value, Value]:
    """Check the ranks of a node's operands, and return the cosines and sines for `position_ids` [batch, tokens]."""
    check_rank(cos_cache, "cos_cache", 2)
    check_rank(position_ids, "position_ids", 2)
    return look_up_angles(cos_cache, sin_cache, position_ids)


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
    cos, sin = (cos_cache, sin_cache) if position_ids is None else cached_angles(cos_cache, sin_cache, position_ids)
    check_rank(cos, "cos_cache", 3)
    rotated = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[2] != rotated:
        raise ShapeError(f"cos_cache has {cos.shape[2]} angles for each position, but {rotated} features rotate")
    result = rotate(heads, cos, sin, interleaved=bool(interleaved))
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
