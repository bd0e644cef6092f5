"""Runs an architecture over a paged KV cache, on a batch of sequences."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32, INT32, Array
from vkinfer.core.symbolic import is_symbolic
from vkinfer.generation.architecture import Architecture, AttentionLayer
from vkinfer.generation.decoder import Feed
from vkinfer.generation.paged_cache import PagedCache, PagedSequence
from vkinfer.generation.sampling import Method, choose
from vkinfer.kernels.attention.decode import MAX_UNSPLIT_KEYS
from vkinfer.kernels.attention.paged import suits_paged_attention
from vkinfer.kernels.base.task import Float32Fallback
from vkinfer.ops import Value
from vkinfer.ops.attention.paged import NO_SLOT, PAGE, attend_to_pages, attend_to_slots
from vkinfer.runtime import DeviceArray, Engine, TracedFunction

MEMORY_SHARE = 0.85
"""The weights and the cache together may take this share of the device's memory."""
SHORT_RUN = 256
"""Longer runs of a prompt have plans of their own, since kernels chosen for a chat's short turns suit them badly."""
TABLE_GROWTH = 4
"""Page tables are padded to `MAX_UNSPLIT_KEYS` times a power of this, so that a plan serves many lengths."""


class _Form(NamedTuple):
    """What decides a step's plan, beside the shapes of its operands."""

    is_run: bool
    """Whether the tokens follow each other in one sequence, or else each belongs to its own."""
    is_long: bool
    passed: int
    method: Method | None
    """How the same plan chooses the tokens, or None if it ends with the logits."""
    capacities: tuple[int, ...]
    """The slots of each layer. They must never become symbolic sizes, since a plan would then write to a copy."""


class PagedDecoder:
    """Implements `Decoder`. `max_tokens` limits the cache.

    A step of one sequence is one plan, which ends by choosing its token. For a prompt or a batch a second, small plan
    chooses, so that the model is not traced again for each mixture of sampling settings.
    """

    token_dtype = INT32

    def __init__(self, architecture: Architecture, engine: Engine, max_tokens: int | None = None) -> None:
        self.engine, self.switches = engine, architecture.switches
        self.batches = all(suits_paged_attention(layer.width, engine.target.traits) for layer in architecture.layers)
        self._architecture, self._max_tokens = architecture, max_tokens
        self._dtype = FLOAT16 if engine.target.half else FLOAT32
        self._capacities: tuple[int, ...] = ()
        trace = functools.partial(_trace, architecture)
        self._read_run, self._read_batch = TracedFunction(engine, trace, symbolic=True), TracedFunction(engine, trace)
        self._choose = TracedFunction(engine, lambda inputs, method: (choose(inputs[0], method, inputs[1:]), None))
        self.clear()

    def open(self, tokens: Sequence[int], passed: int, *, reuse: bool) -> PagedSequence | None:
        return self.cache.open(tokens, passed, reuse=reuse)

    def chunk_end(self, cache: PagedSequence, total: int, wanted: int) -> int:
        return wanted

    def reserve(self, cache: PagedSequence, end: int) -> bool:
        return self.cache.reserve(cache, end)

    def step(self, caches: Sequence[PagedSequence], feed: Feed) -> tuple[list[DeviceArray], DeviceArray]:
        is_run, is_fused = feed.length > 1 or not self.batches, feed.tokens.size == 1
        places = _run_places(caches[0], feed.length) if is_run else _batch_places(caches, feed.tokens.size)
        arrays = self.cache.arrays
        method, capacities = feed.method if is_fused else None, tuple([x.shape[2] for x in arrays])
        if capacities != self._capacities:
            self._capacities = capacities
            with self.engine.lock:  # The plans for a cache of another size will not run again.
                self.engine.plans.limit_memory(keep=0, max_bytes=0)
        form = _Form(is_run, feed.length > SHORT_RUN, caches[0].passed, method, capacities)
        function = self._read_run if is_run else self._read_batch
        operands = [feed.tokens, *arrays, *places, *(feed.operands if is_fused else ())]
        (logits, *results), _ = function(operands, form, keep=True)
        if not is_fused:
            results, _ = self._choose([logits, *feed.operands], feed.method, keep=True)
        for cache in caches:
            cache.length += feed.length
        return results, logits

    def confirm(self, cache: PagedSequence, tokens: Sequence[int], end: int) -> None:
        self.cache.confirm(cache, tokens, end)

    def release(self, cache: PagedSequence, tokens: Sequence[int] | None) -> None:
        self.cache.release(cache)

    def widen(self) -> bool:
        # A key that does not fit float16 has first overflowed in the kernel that computed it.
        if self._dtype == FLOAT32 or self.engine.target.fallback == Float32Fallback():
            return False
        self._dtype = FLOAT32
        return True

    def trim(self) -> bool:
        return False

    def clear(self) -> None:
        device, architecture = self.engine.device, self._architecture
        room = int(MEMORY_SHARE * device.info.memory_bytes) - architecture.nbytes
        self.cache = PagedCache(device, architecture.layers, self._dtype, room, self._max_tokens)


def _run_places(sequence: PagedSequence, count: int) -> list[Array]:
    """Return the positions of a run of tokens with their slots in each pool, and then each pool's context."""
    start, end = sequence.length, sequence.length + count
    contexts = [own.slots(own.pool.first_seen(start), end) for own in sequence.lists]
    return [np.array([np.arange(start, end), *[slots[-count:] for slots in contexts]], INT32), *contexts]


def _batch_places(sequences: Sequence[PagedSequence], rows: int) -> list[Array]:
    """Return the positions of the sequences' next tokens with their slots in each pool, and then the page tables."""
    pools = len(sequences[0].lists)
    columns = [(x.length, *[own.slot(x.length) for own in x.lists]) for x in sequences]
    places = [np.array(columns + [(0, *[NO_SLOT] * pools)] * (rows - len(sequences)), INT32).T]
    for pool in range(pools):
        lists, pages = [x.lists[pool].table(x.length) for x in sequences], MAX_UNSPLIT_KEYS // PAGE
        while 2 + pages < max(map(len, lists)):
            pages *= TABLE_GROWTH
        tables = np.zeros((rows, 2 + pages), INT32)
        for row, entries in zip(tables, lists, strict=False):
            row[: len(entries)] = entries
        places.append(tables)
    return places


class _Batch:
    """Implements `architecture.Batch`, from the operands that `PagedDecoder.step` passes."""

    def __init__(self, layers: Sequence[AttentionLayer], inputs: Sequence[Value], form: _Form) -> None:
        windows = dict.fromkeys(layer.window for layer in layers)
        self.tokens, self._caches, places = inputs[0], inputs[1 : 1 + len(layers)], inputs[1 + len(layers)]
        assert not any(is_symbolic(cache.size) for cache in self._caches)
        self.positions, self.switches_passed = ops.index_axis(places, 0, 0), form.passed
        self._layers, self._is_run = layers, form.is_run
        self._pages = {
            window: (inputs[2 + len(layers) + pool], ops.index_axis(places, 0, 1 + pool))
            for pool, window in enumerate(windows)
        }

    def attend(self, layer: int, query: Value, key: Value, value: Value, **options: Any) -> Value:
        window, cache = self._layers[layer].window, self._caches[layer]
        if self._is_run:
            return attend_to_slots(query, key, value, cache, *self._pages[window], window=window, **options)
        return attend_to_pages(query, key, value, cache, *self._pages[window], **options)

    def last_rows(self, hidden: Value) -> Value:
        return ops.slice_axis(hidden, 0, -1, None) if self._is_run else hidden


def _trace(architecture: Architecture, inputs: list[Value], form: _Form) -> tuple[list[Value], None]:
    logits, method = architecture(_Batch(architecture.layers, inputs, form)), form.method
    if method is None:
        return [logits], None
    return [logits, *choose(logits, method, inputs[len(inputs) - method.operand_count :])], None
