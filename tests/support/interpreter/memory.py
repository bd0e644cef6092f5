"""The memory of an interpreted dispatch. An access out of bounds, or a race in shared memory, is an AssertionError.

`mask` tells which invocations take part in an access, and `offset` is an int if it is the same for them all.
"""

from typing import Any, NamedTuple

import numpy as np

LANES = 32
UNWRITTEN = 0x7FC17FC1
"""What memory holds before it is written: NaN, as float32, as float16 and as bfloat16."""


class Registers:
    """A variable of each invocation. `owners` is the mask of those for which it exists."""

    def __init__(self, name, dtypes, owners):
        self.name = name
        self.scalars = [_unwritten(dtype) for dtype in dtypes]
        self.owners = owners

    def load(self, offset, dtypes, mask):
        if isinstance(offset, int):
            assert 0 <= offset <= len(self.scalars) - len(dtypes), f"a load past the end of {self.name}"
            return self.scalars[offset : offset + len(dtypes)]
        value = None
        for each in np.unique(offset[mask]).tolist():
            own = self.load(each, dtypes, mask)
            value = [np.where(offset == each, new, old) for new, old in zip(own, value or own, strict=True)]
        return value

    def store(self, offset, value, mask):
        if not isinstance(offset, int):
            for each in np.unique(offset[mask]).tolist():
                self.store(each, value, mask & (offset == each))
            return
        assert 0 <= offset <= len(self.scalars) - len(value), f"a store past the end of {self.name}"
        for at, scalar in enumerate(value, offset):
            self.scalars[at] = scalar if mask is self.owners else np.where(mask, scalar, self.scalars[at])


def _unwritten(dtype):
    return np.zeros(1, bool) if dtype.kind == "b" else np.full(2, UNWRITTEN, np.uint32).view(dtype)[:1]


class Buffer:
    """Words that all invocations share."""

    def __init__(self, words, name):
        self.words, self.name = words, name

    def places(self, offset, count, mask, writes):
        """Return the words that the invocations of the mask start at."""
        own = np.broadcast_to(offset, mask.shape)[mask]
        assert own.max() + count <= self.words.size, f"word {own.max()} is past the {self.words.size} of {self.name}"
        return own

    def load(self, offset, dtypes, mask):
        at = self.places(offset, len(dtypes), mask, writes=False)
        if isinstance(offset, int) and not isinstance(self, Shared):
            return [self.words[offset + i : offset + i + 1].copy().view(dtype) for i, dtype in enumerate(dtypes)]
        everyone = np.zeros(mask.shape, np.int64)
        everyone[mask] = at
        return [self.words[everyone + i].view(dtype) for i, dtype in enumerate(dtypes)]

    def store(self, offset, value, mask):
        at = self.places(offset, len(value), mask, writes=True)
        for i, scalar in enumerate(value):
            self.words[at + i] = np.broadcast_to(scalar, mask.shape)[mask].view(np.uint32)

    def update(self, function, offset, scalar, mask):
        """An atomic operation, which races with no other. It is checked as a load is."""
        at = self.places(offset, 1, mask, writes=False)
        function.at(self.words, at, np.broadcast_to(scalar, mask.shape)[mask])


class Shared(Buffer):
    """A variable of each workgroup. Between two barriers, a word that one subgroup writes is no other's to touch."""

    def __init__(self, name, size, groups, threads):
        super().__init__(np.full(groups * size, UNWRITTEN, np.uint32), name)
        self.size, self.groups = size, groups
        self.bases = np.arange(groups).repeat(threads) * size
        self.subgroups = np.uint64(1) << np.tile(np.arange(threads, dtype=np.uint64) // LANES, groups)
        self.readers, self.writers = np.zeros((2, groups * size), np.uint64)

    def places(self, offset, count, mask, writes):
        own = np.broadcast_to(offset, mask.shape)[mask]
        assert own.max() + count <= self.size, f"an access past the end of {self.name}"
        at, subgroups = own + self.bases[mask], self.subgroups[mask]
        for i in range(count):
            np.bitwise_or.at(self.writers if writes else self.readers, at + i, subgroups)
            others = self.writers[at + i] | self.readers[at + i] if writes else self.writers[at + i]
            assert not (others & ~subgroups).any(), (
                f"two subgroups race as one {'writes' if writes else 'reads'} {self.name}"
            )
        return at

    def barrier(self, mask):
        arrived = mask.reshape(self.groups, -1).any(1)
        for touched in (self.readers, self.writers):
            touched.reshape(self.groups, -1)[arrived] = 0


class Pointer(NamedTuple):
    memory: Any
    offset: Any
    type: Any
