"""Rotary position embeddings (RoPE)."""

from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.errors import ShapeError
from vkinfer.ops import Value
from vkinfer.ops.checks import check_broadcasts, check_rank, check_shape


def look_up_angles(cos_table: Value, sin_table: Value, positions: Value) -> tuple[Value, Value]:
    """Return the cosines and sines for `positions` [batch, tokens], from tables of shape [positions, pairs].

    A position that is outside the tables is an error.
    """
    return ops.take(cos_table, positions, checked=True), ops.take(sin_table, positions, checked=True)


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotate the first `2 * pairs` features of [batch, heads, tokens, width] by angles [batch, tokens, pairs].

    With `interleaved`, features 2i and 2i + 1 form a pair, as in GPT-J. Otherwise features i and i + pairs do, as in
    GPT-NeoX. Any further features are left unchanged.
    """
    check_rank(cos, "the cosines", 3)
    check_shape(sin, "the sines", cos.shape)
    batch, heads, tokens, width = x.shape
    pairs = cos.shape[2]
    check_broadcasts(cos, "the cosines", (batch, tokens, pairs))
    if 2 * pairs > width:
        raise ShapeError(f"{pairs} angles rotate {2 * pairs} features, but a head has {width}")
    # An empty tensor cannot have symbolic sizes, so splitting off an empty part would need a plan per token count.
    rotating, *unchanged = ops.split(x, [2 * pairs, width - 2 * pairs], 3) if 2 * pairs < width else [x]
    # The two members of a pair get an axis of their own. Flipping that axis is a view, so the rotation is one kernel.
    member_axis = 4 if interleaved else 3
    members = ops.reshape(rotating, (batch, heads, tokens, *((pairs, 2) if interleaved else (2, pairs))))
    members, partners = ops.widen(members), ops.widen(ops.flip(members, [member_axis]))
    cos, sin = (ops.unsqueeze(ops.cast(table, members.dtype), [1, member_axis]) for table in (cos, sin))
    signs = ops.constant([-1, 1] if interleaved else [[-1], [1]], members.dtype)
    rotated = members * cos + partners * sin * signs
    return ops.concat([ops.reshape(ops.cast(rotated, x.dtype), rotating.shape), *unchanged], 3)


class Rotation(NamedTuple):
    """The arguments of `rotate` for a flat batch of tokens. The tables are [tokens, 1, pairs]."""

    cos: Value
    sin: Value
    interleaved: bool

    def __call__(self, x: Value) -> Value:
        """Rotate [tokens, heads, width]."""
        return ops.squeeze(rotate(ops.unsqueeze(x, [2]), self.cos, self.sin, interleaved=self.interleaved), [2])
