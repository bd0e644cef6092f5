"""The interface between a decoder's layers, which an architecture computes, and its KV cache.

An architecture is a function of a flat batch of tokens. It never sees which sequence a token belongs to, or where keys
and values are stored: it hands each layer's queries, keys and values to the batch, which attends.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from vkinfer.ops import Value
from vkinfer.ops.attention.rotary import Rotation


class AttentionLayer(NamedTuple):
    """What one layer keeps in the KV cache. Keys and values both have `heads` heads of `width` features."""

    heads: int
    width: int
    window: int | None = None
    """If set, a token attends to this many tokens, of which it is the last."""


class Batch(Protocol):
    """The tokens of one step: a part of one prompt, or the next token of each of several sequences.

    Their `count` may be symbolic.
    """

    @property
    def tokens(self) -> Value:
        """The tokens' ids, as int32 [count]. All are within the vocabulary."""

    @property
    def positions(self) -> Value:
        """Each token's position in its sequence, as int32 [count]."""

    @property
    def switches_passed(self) -> int:
        """How many of the architecture's `switches` the sequences are longer than. It is the same for all of them."""

    def attend(
        self,
        layer: int,
        query: Value,
        key: Value,
        value: Value,
        *,
        scale: float | None = None,
        softcap: float = 0.0,
        sinks: Value | None = None,
        rotation: Rotation | None = None,
    ) -> Value:
        """Add keys and values to a layer's cache, and return the causal attention, as [count, heads * width].

        The operands are [count, heads, width]. Adjacent query heads may share a key and value head. `rotation` applies
        to the queries and the keys first, and the other options are as for `ops.attend`. The result has the query's
        dtype. Call this once for each layer.
        """

    def last_rows(self, hidden: Value) -> Value:
        """Return the rows of [count, features] that need logits: that of each sequence's last token."""


class Architecture(Protocol):
    """A decoder whose layers are written in `ops`. Its weights are constants."""

    @property
    def layers(self) -> Sequence[AttentionLayer]:
        """The layers, by the numbers that `Batch.attend` takes."""

    @property
    def switches(self) -> Collection[int]:
        """The sequence lengths past which the model rotates all tokens by other tables, as LongRoPE does."""

    @property
    def nbytes(self) -> int:
        """The memory that its weights take on the device."""

    def __call__(self, batch: Batch, /) -> Value:
        """Trace a step, and return the logits of `batch.last_rows`, as [sequences, vocabulary]."""
