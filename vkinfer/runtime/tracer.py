"""Traces one call, and cuts its graph into stages wherever the trace needs the contents of a value."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.core.dtypes import UINT32, Array, is_float
from vkinfer.core.graph import Value, constant, evaluate, placeholder, walk
from vkinfer.core.tracing import FUSING, TRACER
from vkinfer.gpu import Buffer
from vkinfer.ops.reductions import Reduce
from vkinfer.ops.scanning import Scan
from vkinfer.ops.views import Reshape
from vkinfer.runtime.cache import Ending, Stage, contents_key
from vkinfer.runtime.drafts import Draft, Precedents
from vkinfer.runtime.engine import Engine
from vkinfer.runtime.segment import SEED, Segment

SHAPE_ELEMENTS = 64
"""Arithmetic on integer feeds counts as shape arithmetic, and runs on the host, while no tensor is larger."""


class Tracer:
    """Implements `core.tracing.Tracer`.

    `chain` and `results` hold the stages that this call has run already. Tracing is deterministic, so the trace
    meets those stages again in order, and only the ones after them are compiled. They are appended to both lists.
    """

    def __init__(
        self,
        engine: Engine,
        key: Hashable,
        arrays: Sequence[Array],
        chain: list[Stage],
        results: list[list[Array]],
        *,
        precedents: Precedents,
        borrow: bool,
    ) -> None:
        self.live: list[Callable[[], Iterable[Value]]] = []
        self._engine = engine
        self._key = key
        self._arrays = arrays
        self._chain = chain
        self._results = results
        self._precedents = precedents
        self._borrow = borrow
        self._position = 0
        self._feeds: dict[Value, int] = {}
        self._seed = placeholder(UINT32, (2,))
        self._draws = 0
        self._known: dict[Value, Array] = {}
        self._stand_ins: dict[Value, Value] = {}
        self._resident: dict[Value, Buffer] = {}

    def trace(self, function: Callable[[list[Value], Any], tuple[list[Value], Any]], static: Hashable) -> None:
        """Trace and run the function. The chain's last stage then has its ending."""
        inputs = [self._input(index, array) for index, array in enumerate(self._arrays)]
        self._feeds[self._seed] = SEED
        token, fusing = TRACER.set(self), FUSING.set(self._engine.target.fuse)
        try:
            outputs, extra = function(inputs, static)
        finally:
            TRACER.reset(token)
            FUSING.reset(fusing)
        computed = [value for value in outputs if not value.is_constant]
        places = iter(range(len(computed)))
        ending = Ending(tuple(value.numpy() if value.is_constant else next(places) for value in outputs), extra)
        self._advance(lambda: self._stage(computed, [], ending) if computed else Stage(ending=ending))

    def seed(self) -> Value:
        """Return two words that are drawn anew for every run, and differ from those of every other call."""
        self._draws += 1
        return self._seed ^ constant([self._draws, 0], UINT32)

    def read(self, value: Value) -> Array:
        """Return a value's contents, from the feeds if it is shape arithmetic, and else from the device."""
        if value not in self._known:
            feeds = self._shape_arithmetic_feeds(value)
            if feeds is None:
                self._known[value] = self._cut(value)
            else:
                self._known.update({feed: self._pin(self._feeds[feed]) for feed in feeds})
                self._known[value] = evaluate([value], self._known)[0]
        return self._known[value]

    def _input(self, index: int, array: Array) -> Value:
        if array.size == 0:
            return constant(np.empty(array.shape, array.dtype))
        if array.dtype.hasobject:
            return constant(self._pin(index))
        value = placeholder(array.dtype, array.shape)
        self._feeds[value] = index
        return value

    def _pin(self, index: int) -> Array:
        return self._advance(lambda: Stage(feed=index))[1][0]

    def _shape_arithmetic_feeds(self, root: Value) -> list[Value] | None:
        """Return the feeds from which the host may compute `root`, or None if that is the device's work."""
        plain = root.inputs[0] if isinstance(root.op, Reshape) else root
        if plain in self._feeds and plain is not self._seed and plain not in self._known:
            return [plain]

        def settled(value: Value) -> bool:
            return value.is_constant or value in self._known

        feeds = []
        for value in walk(
            [root], lambda value: settled(value) or value.size > SHAPE_ELEMENTS or value in self._stand_ins
        ):
            if settled(value):
                continue
            # What is summed is data, such as a short sentence's tokens. Keying plans by it would trace every call.
            if value.size > SHAPE_ELEMENTS or value in self._stand_ins or isinstance(value.op, (Reduce, Scan)):
                return None
            if value.op is None:
                if is_float(value.dtype) or value is self._seed:
                    return None
                feeds.append(value)
        return feeds

    def _cut(self, value: Value) -> Array:
        """Run what `value` needs, and keep on the device whatever of that the rest of the trace can still reach."""

        def exists(other: Value) -> bool:
            return other.is_constant or other in self._stand_ins

        now = {other for other in walk([value], exists) if other.op is not None and not exists(other)}
        live = [other for scope in self.live for other in scope()]
        reached = walk(live, lambda other: exists(other) or other in now)
        kept = [other for other in reached if other in now and other is not value]
        stage, results = self._advance(lambda: self._stage([value], kept))
        assert stage.segment is not None
        for other, buffer in zip([value, *kept], stage.segment.outputs, strict=True):
            stand_in = self._stand_ins[other] = placeholder(other.dtype, other.shape)
            self._resident[stand_in] = buffer
        fed = stage.segment.fed
        self._resident.update({feed: fed[index] for feed, index in self._feeds.items() if index in fed})
        return results[0]

    def _stage(self, results: Sequence[Value], kept: Sequence[Value], ending: Ending | None = None) -> Stage:
        # A draft outlives the trace, so it gets only what this stage reads, and nothing that holds the call's arrays.
        roots, device, weights, feeds = [*results, *kept], self._engine.device, self._engine.weights, self._feeds
        earlier = self._stand_ins
        reached = walk(roots, lambda value: value.is_constant or value in earlier) if self._resident else []
        given = {value: earlier[value] for value in reached if value in earlier}
        resident = {value: self._resident[value] for value in (*reached, *given.values()) if value in self._resident}

        def record(plan: Plan) -> Segment:
            return Segment(device, weights, plan, resident=resident, feeds=feeds, results=results)

        draft = Draft(self._precedents, roots, given, record, sum(value.size for value in (*feeds, *given)))
        segment = draft.first(self._engine.target, borrow=self._borrow)
        return Stage(segment=segment, ending=ending, draft=None if draft.is_final else draft)

    def _advance(self, make: Callable[[], Stage]) -> tuple[Stage, list[Array]]:
        """Return the next stage and its results, making and running it if this call has not."""
        if self._position == len(self._chain):
            stage = make()
            results = stage.run(self._arrays)
            if self._chain:
                self._engine.plans.add(stage, self._chain[-1].following, contents_key(self._results[-1][0]))
            else:
                self._engine.plans.add(stage, self._engine.plans.roots, self._key)
            self._chain.append(stage)
            self._results.append(results)
        self._position += 1
        return self._chain[self._position - 1], self._results[self._position - 1]
