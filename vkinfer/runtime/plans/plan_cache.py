"""The plans of one engine, as trees of stages whose total size is bounded.

A function's plan for one signature is a chain of stages. Each stage but the last ends in a graph break: it returns the
contents of a value that the trace asked for, and those contents choose the next stage among its children.
"""

from __future__ import annotations

from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vkinfer.runtime.memory.device_array import AnyArray, on_host

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from vkinfer.core.dtypes import Array
    from vkinfer.runtime.execute.segment import Segment
    from vkinfer.runtime.plans.provisional import ProvisionalPlan

MAX_STAGES = 128
MAX_BYTES = 1 << 30
"""Neither limit evicts the stages of the latest call."""

CHECKPOINT: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint", default=None)
"""Called before each stage. It may raise, to end a long call."""


@dataclass(frozen=True)
class OutputSources:
    """Where each of a function's outputs comes from: an index into the last segment's results, or a constant."""

    sources: tuple[int | Array, ...]
    extra: Any
    """What the function returned beside its outputs."""


@dataclass(eq=False)
class Stage:
    """One link of a chain. It reads the contents of a feed, or runs a segment. The last stage may do neither."""

    feed: int | None = None
    segment: Segment | None = None
    output_sources: OutputSources | None = None
    """Set only on the last stage of a chain."""
    provisional: ProvisionalPlan | None = None
    """Set while `segment` has borrowed kernel choices, and may be replaced by a faster one."""
    children: dict[Hashable, Stage] = field(default_factory=dict)
    """The next stage, by the `contents_key` of this stage's result."""

    def run(self, arrays: Sequence[AnyArray]) -> list[Any]:
        """Return the stage's results."""
        if (checkpoint := CHECKPOINT.get()) is not None:
            checkpoint()
        if self.segment is not None:
            return self.segment.run(arrays)
        return [] if self.feed is None else [on_host(arrays[self.feed])]


def contents_key(array: Array) -> Hashable:
    """Return a hashable form of an array's contents, for comparing arrays of one shape and dtype."""
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


class PlanCache:
    """A least-recently-used cache of stages.

    Updates are ordered so that, wherever Ctrl-C interrupts one, every stage that a call can reach is in `_entries`.
    """

    def __init__(self) -> None:
        self.roots: dict[Hashable, Stage] = {}
        """The first stage of each exact plan, by signature."""
        self._entries: OrderedDict[Stage, tuple[dict[Hashable, Stage], Hashable]] = OrderedDict()
        """Every stage, least recently used first, with the dict that holds it and its key there."""
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def latest(self) -> Stage:
        """The first stage of the latest call."""
        return next(reversed(self._entries))

    def add(self, stage: Stage, siblings: dict[Hashable, Stage], key: Hashable) -> None:
        """Store a stage under `key` in `siblings`, such as `roots` or another stage's `children`."""
        self._entries[stage] = siblings, key
        self._nbytes += stage.segment.nbytes if stage.segment else 0
        siblings[key] = stage

    def replace_segment(self, stage: Stage, segment: Segment) -> None:
        """Give a stage another segment. Its descendants are dropped, since they read the old segment's buffers."""
        assert stage.segment is not None
        later = list(stage.children.values())
        while later:
            dropped = later.pop()
            later += dropped.children.values()
            self._drop(dropped)
        self._nbytes += segment.nbytes - stage.segment.nbytes
        stage.segment = segment

    def touch(self, chain: Sequence[Stage]) -> None:
        """Mark a call's stages as recently used, from the last to the first, so that eviction starts at the leaves."""
        for stage in reversed(chain):
            self._entries.move_to_end(stage)

    def trim(self, keep: int, max_stages: int = MAX_STAGES) -> None:
        """Evict down to the limits, but keep the latest `keep` stages."""
        while len(self._entries) > keep and (len(self._entries) > max_stages or self._nbytes > MAX_BYTES):
            self._drop(next(iter(self._entries)))

    def _drop(self, stage: Stage) -> None:
        siblings, key = self._entries[stage]
        if siblings.get(key) is stage:
            del siblings[key]
        del self._entries[stage]
        self._nbytes -= stage.segment.nbytes if stage.segment else 0
