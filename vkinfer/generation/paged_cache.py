"""The KV cache that an architecture's sequences share: each layer's pages on the device, and who holds which."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vkinfer.core.dtypes import INT32, Array, DType
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.core.shapes import MAX_ELEMENTS, ceil_div
from vkinfer.generation.architecture import AttentionLayer
from vkinfer.generation.decoder import CHUNK
from vkinfer.generation.pages import PagePool, page_keys
from vkinfer.gpu import Device
from vkinfer.ops.attention.paged import PAGE
from vkinfer.runtime import DeviceArray
from vkinfer.runtime.memory.kv_cache import copies_of

FIRST_TOKENS, FIRST_BYTES = 4096, 128 << 20
"""The cache starts with room for this many tokens, or with this much memory if that is less."""
GROWTH, HEADROOM = 1.5, 1.0625
"""A full cache grows by `GROWTH`, or to `HEADROOM` times what is needed if that is more. That takes new plans."""


@dataclass(eq=False)
class PageList:
    """One sequence's pages in one pool. A window has passed the `dropped` pages before them."""

    pool: PagePool
    pages: list[int]
    dropped: int

    def missing(self, end: int) -> int:
        """Return how many more pages the tokens up to `end` need."""
        return max(ceil_div(end, PAGE) - self.dropped - len(self.pages), 0)

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE - self.dropped] * PAGE + position % PAGE

    def slots(self, start: int, end: int) -> Array:
        """Return the slots of the tokens from `start` to `end`."""
        places = np.arange(start, end, dtype=INT32) - self.dropped * PAGE
        slots: Array = np.array(self.pages, INT32)[places // PAGE] * PAGE + places % PAGE
        return slots

    def table(self, position: int) -> list[int]:
        """Return the page table of `PagedAttention` for the token at `position`."""
        first = self.pool.first_seen(position)
        skipped = first // PAGE
        pages = self.pages[skipped - self.dropped : ceil_div(position, PAGE) - self.dropped]
        return [first - skipped * PAGE, position - skipped * PAGE, *pages]


@dataclass(eq=False)
class PagedSequence:
    """One sequence's part of the cache."""

    length: int
    passed: int
    lists: list[PageList]
    """Its pages in each pool."""
    keys: list[bytes] = field(default_factory=list)
    """The keys of its full pages whose steps have succeeded."""


class PagedCache:
    """Grows as sequences need pages, up to `max_tokens` in each layer. Only a lone sequence takes it past `max_bytes`.

    Layers with the same window form a pool, in which a sequence has one list of pages.
    """

    def __init__(
        self, device: Device, layers: Sequence[AttentionLayer], dtype: DType, max_bytes: int, max_tokens: int | None
    ) -> None:
        self.pools = [PagePool(window) for window in dict.fromkeys(layer.window for layer in layers)]
        self.arrays = [DeviceArray.empty(device, dtype, (2, layer.heads, 0, layer.width)) for layer in layers]
        """Each layer's keys and values."""
        self._device, self._layers, self._open = device, layers, 0
        elements = [2 * layer.heads * PAGE * layer.width for layer in layers]
        self._page_bytes = {pool.window: 0 for pool in self.pools}
        for layer, count in zip(layers, elements, strict=True):
            self._page_bytes[layer.window] += count * dtype.itemsize
        self._max_bytes = max_bytes
        self._first_pages = min(FIRST_TOKENS // PAGE, FIRST_BYTES // sum(self._page_bytes.values()))
        bound = min(device.traits.max_binding_bytes // dtype.itemsize, MAX_ELEMENTS) // max(elements)
        self._max_pages = bound if max_tokens is None else min(bound, ceil_div(max_tokens, PAGE))

    def open(self, tokens: Sequence[int], passed: int, *, reuse: bool) -> PagedSequence | None:
        """Start a sequence from the longest prefix that is cached, if there is room for the rest of its tokens."""
        keys = list(page_keys(tokens, 0, (len(tokens) - 1) // PAGE, bytes([passed]))) if reuse else []
        count = max(set.intersection(*[pool.starting_points(keys) for pool in self.pools]))
        sequence = PagedSequence(count * PAGE, passed, [], keys[:count])
        for pool in self.pools:
            dropped = pool.first_seen(sequence.length) // PAGE
            sequence.lists.append(PageList(pool, list(map(pool.share, keys[dropped:count])), dropped))
        # A page is left for each of the other sequences, so that this one is not preempted at once.
        spare, self._open = self._open, self._open + 1
        for own in sequence.lists:
            end = (
                len(tokens) if own.pool.window is None else min(len(tokens), sequence.length + own.pool.window + CHUNK)
            )
            if not self._make_room(own.pool, own.missing(end) + spare):
                self.release(sequence)
                return None
        return sequence

    def reserve(self, sequence: PagedSequence, end: int) -> bool:
        """Take the pages for the tokens up to `end`, and tell whether there were enough."""
        for own in sequence.lists:
            if missing := own.missing(end):
                if not self._make_room(own.pool, missing):
                    return False
                own.pages += [own.pool.take() for _ in range(missing)]
        return True

    def confirm(self, sequence: PagedSequence, tokens: Sequence[int], end: int) -> None:
        """Publish the full pages up to `end`, and give back those that a window has passed."""
        first, before = len(sequence.keys), sequence.keys[-1] if sequence.keys else bytes([sequence.passed])
        for index, key in enumerate(page_keys(tokens, first, end // PAGE, before), first):
            sequence.keys.append(key)
            for own in sequence.lists:
                own.pool.publish(own.pages[index - own.dropped], key)
        for own in sequence.lists:
            if (count := own.pool.first_seen(end) // PAGE - own.dropped) > 0:
                for page in own.pages[:count]:
                    own.pool.give_back([page])
                own.pages, own.dropped = own.pages[count:], own.dropped + count

    def release(self, sequence: PagedSequence) -> None:
        self._open -= 1
        for own in sequence.lists:
            own.pool.give_back(own.pages)

    def _make_room(self, pool: PagePool, count: int) -> bool:
        """Grow a pool if need be, so that `count` more pages can be taken. Tell whether they can."""
        needed = pool.used + count
        if needed <= pool.capacity:
            return True
        others = sum(other.capacity * self._page_bytes[other.window] for other in self.pools if other is not pool)
        least = max(self._first_pages, int(HEADROOM * needed) + 1)
        affordable = (self._max_bytes - others) // self._page_bytes[pool.window]
        most = min(self._max_pages, affordable if self._open > 1 else max(affordable, least))
        wanted = max(least, int(GROWTH * pool.capacity))
        return needed <= most and (self._grow(pool, min(wanted, most)) or self._grow(pool, needed))

    def _grow(self, pool: PagePool, capacity: int) -> bool:
        """Move each of a pool's layers to a larger array, one at a time so that little memory is held twice."""
        for index, layer in enumerate(self._layers):
            old = self.arrays[index]
            if layer.window == pool.window and old.shape[2] < capacity * PAGE:
                try:
                    new = DeviceArray.empty(self._device, old.dtype, (2, layer.heads, capacity * PAGE, layer.width))
                except OutOfMemoryError:
                    return False
                if old.size:
                    self._device.copy(copies_of(old, new.allocation.buffer, new.strides)).wait()
                self.arrays[index] = old = new
                self._device.buffer_pool.release()
        pool.extend(capacity)
        return True
