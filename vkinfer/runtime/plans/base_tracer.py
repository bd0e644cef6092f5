"""What the exact and symbolic tracers share: calling the function, and computing shape arithmetic on the host."""

import contextlib
import gc
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from vkinfer.core.dtypes import UINT32, Array, is_float
from vkinfer.core.graph import Value, constant, evaluate, placeholder, walk
from vkinfer.core.tracing import FUSING, ORIGIN, TRACER
from vkinfer.ops.reductions import Reduce
from vkinfer.ops.scanning import Scan
from vkinfer.ops.views import Reshape
from vkinfer.runtime.execute.feeds import RUNS, SEED
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.plan_cache import OutputSources

Function = Callable[[list[Value], Any], tuple[list[Value], Any]]

SHAPE_ELEMENTS = 64
"""Arithmetic on integer feeds counts as shape arithmetic, and runs on the host, while no tensor is larger."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    Tracing makes thousands of objects and no cycles. The collections that they trigger would take longer than the
    trace.
    """
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()


def split_outputs(outputs: Sequence[Value], extra: Any, *, keep: bool) -> tuple[list[Value], OutputSources]:
    """Return the outputs that the device must compute, and the source of every output.

    With `keep`, a constant is computed on the device too, unless it is empty or holds strings.
    """

    def is_computed(value: Value) -> bool:
        return not value.is_constant or (keep and value.size > 0 and not value.dtype.hasobject)

    computed = list(filter(is_computed, outputs))
    indices = iter(range(len(computed)))
    return computed, OutputSources(
        tuple(next(indices) if is_computed(value) else value.numpy() for value in outputs), extra
    )


class BaseTracer(ABC):
    """Implements `core.tracing.Tracer`."""

    def __init__(self, engine: Engine) -> None:
        self.live: list[Callable[[], Iterable[Value]]] = []
        """Functions that list the values which the rest of the trace may use. A graph break keeps those on the device.
        """
        self._engine = engine
        self._seed, self._runs = placeholder(UINT32, (2,)), placeholder(UINT32, (2,))
        self._feeds: dict[Value, int] = {self._seed: SEED, self._runs: RUNS}
        """Each input's index among the call's operands, or `SEED` or `RUNS`."""
        self._seeds_drawn = 0
        self._requests: Counter[str] = Counter()
        self._known: dict[Value, Array] = {}
        """The contents of the values that have been read so far."""
        self._stand_ins: dict[Value, Value] = {}
        """For each value that was computed before a graph break, the placeholder through which later stages read it."""

    def seed(self) -> Value:
        """Return two words that are drawn anew for every run, and differ from those of every other call."""
        self._seeds_drawn += 1
        return self._seed ^ constant([self._seeds_drawn, 0], UINT32)

    def progress(self) -> tuple[Value, int]:
        """Return the number of the engine's earlier runs, and how often this node has called this in the trace."""
        self._requests[ORIGIN.get()] += 1
        return self._runs, self._requests[ORIGIN.get()] - 1

    def read(self, value: Value) -> Array:
        """Return a value's contents, from the feeds if it is shape arithmetic, and else from the device."""
        if value not in self._known:
            feeds = self._shape_arithmetic_feeds(value)
            if feeds is None:
                self._known[value] = self._graph_break(value)
            else:
                self._known.update({feed: self._guard_on_contents(self._feeds[feed]) for feed in feeds})
                self._known[value] = evaluate([value], self._known)[0]
        return self._known[value]

    def _is_operand(self, value: Value) -> bool:
        return self._feeds.get(value, SEED) >= 0

    def _call(self, function: Function, inputs: list[Value], static: Hashable) -> tuple[list[Value], Any]:
        token, fusing = TRACER.set(self), FUSING.set(self._engine.target.fuse)
        try:
            return function(inputs, static)
        finally:
            TRACER.reset(token)
            FUSING.reset(fusing)

    @abstractmethod
    def _guard_on_contents(self, index: int) -> Array:
        """Return the contents of a feed, and make the plan valid only for calls with the same contents."""

    @abstractmethod
    def _graph_break(self, value: Value) -> Array:
        """Return the contents of a value that only the device can compute, by running the graph so far."""

    def _shape_arithmetic_feeds(self, root: Value) -> list[Value] | None:
        """Return the feeds from which the host may compute `root`, or None if that is the device's work."""
        plain = root.inputs[0] if isinstance(root.op, Reshape) else root
        if self._is_operand(plain) and plain not in self._known:
            return [plain]

        def is_known(value: Value) -> bool:
            return value.is_constant or value in self._known

        feeds = []
        for value in walk(
            [root], lambda value: is_known(value) or value.size > SHAPE_ELEMENTS or value in self._stand_ins
        ):
            if is_known(value):
                continue
            # An operand of a reduction or scan is data, such as a short sentence's tokens, and not a shape. Plans that
            # were keyed by its contents would be traced again for every call.
            if value.size > SHAPE_ELEMENTS or value in self._stand_ins or isinstance(value.op, (Reduce, Scan)):
                return None
            if value.op is None:
                if is_float(value.dtype) or not self._is_operand(value):
                    return None
                feeds.append(value)
        return feeds
