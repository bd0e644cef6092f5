"""Weights that can be read again, so that the host need not keep them once the device has them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable

from vkinfer.core.dtypes import NARROW_INTEGERS, Array, DType
from vkinfer.core.graph import Value, walk
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import Shape


class Stored(Primitive):
    """A primitive with no operands that loads a weight. `read` returns the same contents every time, or raises."""

    def __init__(self, read: Callable[[], Array]) -> None:
        self._read = read
        self.held: Array | None = None

    def reference(self, *arrays: Array) -> Array:
        held = self.held
        if held is None:
            held = self.held = self._read()
        return held


def stored(read: Callable[[], Array], dtype: DType, shape: Shape) -> Value:
    """Return a constant that is read when it is first needed. Like any weight, it gets a random digest."""
    value = Value(dtype, shape, Stored(read))
    value.is_constant = True
    value.digest = os.urandom(16)
    return value


def release(uploaded: Iterable[Value]) -> None:
    """Drop the host's copy of the weights behind constants that are now on the device.

    A weight of which only a slice was uploaded, such as a table of position embeddings, is kept, because the next plan
    may need another slice.
    """
    taken: Counter[Value] = Counter()
    for constant in uploaded:
        for source in walk([constant]):
            taken[source] += constant.size
    for source, count in taken.items():
        packed = 2 if source.dtype in NARROW_INTEGERS else 1
        if isinstance(source.op, Stored) and count * packed >= source.size:
            source.op.held = None
