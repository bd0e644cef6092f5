"""The plans of one engine, as trees of bounded total size.

A function's plan for one signature is a chain of stages. Each stage but the last yields the contents of a value
that the trace asked for, and those contents choose the next stage.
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
    """Where a function's outputs come from: a segment's result by its place, or a constant."""

    sources: tuple[int | Array, ...]
    extra: Any


@dataclass(eq=False)
class Stage:
    """Reads the contents of a feed, runs a segment, or, at the end of a chain, does neither."""

    feed: int | None = None
    segment: Segment | None = None
    ending: OutputSources | None = None
    provisional: ProvisionalPlan | None = None
    """Set while a better segment may be had."""
    following: dict[Hashable, Stage] = field(default_factory=dict)

    def run(self, arrays: Sequence[AnyArray]) -> list[Any]:
        """Return the stage's results."""
        if (checkpoint := CHECKPOINT.get()) is not None:
            checkpoint()
        if self.segment is not None:
            return self.segment.run(arrays)
        return [] if self.feed is None else [on_host(arrays[self.feed])]


def contents_key(array: Array) -> Hashable:
    """Return what tells apart arrays of one shape and dtype."""
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


class PlanCache:
    """Evicts the stages that ran longest ago. Wherever Ctrl-C strikes, a stage that a call can find has a place."""

    def __init__(self) -> None:
        self.roots: dict[Hashable, Stage] = {}
        self._places: OrderedDict[Stage, tuple[dict[Hashable, Stage], Hashable]] = OrderedDict()
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._places)

    @property
    def latest(self) -> Stage:
        """The first stage of the latest call."""
        return next(reversed(self._places))

    def add(self, stage: Stage, siblings: dict[Hashable, Stage], key: Hashable) -> None:
        """File a stage among the roots, or among the stages that follow another."""
        self._places[stage] = siblings, key
        self._nbytes += stage.segment.nbytes if stage.segment else 0
        siblings[key] = stage

    def replace_segment(self, stage: Stage, segment: Segment) -> None:
        """Give a stage another segment. The stages after it go, since they read the old one's buffers."""
        assert stage.segment is not None
        later = list(stage.following.values())
        while later:
            dropped = later.pop()
            later += dropped.following.values()
            self._drop(dropped)
        self._nbytes += segment.nbytes - stage.segment.nbytes
        stage.segment = segment

    def touch(self, chain: Sequence[Stage]) -> None:
        """Mark a call's stages as the latest, the first of them most of all, so that eviction starts at the leaves."""
        for stage in reversed(chain):
            self._places.move_to_end(stage)

    def trim(self, keep: int, max_stages: int = MAX_STAGES) -> None:
        """Evict down to the limits, but keep the latest `keep` stages."""
        while len(self._places) > keep and (len(self._places) > max_stages or self._nbytes > MAX_BYTES):
            self._drop(next(iter(self._places)))

    def _drop(self, stage: Stage) -> None:
        siblings, key = self._places[stage]
        if siblings.get(key) is stage:
            del siblings[key]
        del self._places[stage]
        self._nbytes -= stage.segment.nbytes if stage.segment else 0
