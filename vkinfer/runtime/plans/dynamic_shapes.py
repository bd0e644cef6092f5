"""Decides which calls get a symbolic plan, and which plan.

Calls that differ only in the sizes of their axes form a group. A group's first call gets an exact plan, since many
programs never change their sizes. From the second set of sizes on, the sizes that have changed are traced as symbolic.
A set of sizes that keeps recurring then gets an exact plan as well.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from vkinfer.core.errors import DeviceError, InputError, LaunchError, OutOfMemoryError, PrecisionError
from vkinfer.core.shapes import Shape
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray
from vkinfer.runtime.plans.base_tracer import Function, collector_paused
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.plan_cache import Stage
from vkinfer.runtime.plans.provisional import FIRST_SIGNATURES, HOT_RUNS, NEAR
from vkinfer.runtime.plans.symbolic_shapes import MIN_SYMBOLIC_SIZE, infer_symbolic_shapes
from vkinfer.runtime.plans.symbolic_stage import ResolvedSizes, SymbolicStage
from vkinfer.runtime.plans.symbolic_tracer import SymbolicTracer

RECENT_CALLS = 32
"""A signature gets an exact plan once `HOT_RUNS` of this many recent calls have had it."""
REMEMBERED_CALLS = 4
"""The number of a group's sets of shapes from which its symbolic sizes are inferred."""
MAX_WASTED_TRACES = 3
"""A group gets no more symbolic traces after this many in a row have failed, or made plans that served no other call.
"""
MAX_CALL_GROUPS = 256

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _CallGroup:
    """The calls that differ only in sizes of at least `MIN_SYMBOLIC_SIZE`."""

    calls: deque[list[Shape]] = field(default_factory=lambda: deque(maxlen=REMEMBERED_CALLS))
    wasted_traces: int = 0


class DynamicShapes:
    """The symbolic plans of one function."""

    def __init__(self, engine: Engine, function: Function) -> None:
        self._engine = engine
        self._function = function
        self._groups: OrderedDict[Hashable, _CallGroup] = OrderedDict()
        self._stages: dict[Hashable, Stage] = {}
        """Keyed by the call's options, its group and a serial number. The engine's `PlanCache` evicts entries."""
        self._plans_made = 0
        self._recent: deque[Hashable] = deque(maxlen=RECENT_CALLS)
        self._signatures = 0

    def find(
        self, operands: Sequence[AnyArray], operand_keys: Sequence[Hashable], static: Hashable, *, keep: bool
    ) -> tuple[SymbolicStage, ResolvedSizes] | None:
        """Find or trace a symbolic plan for a call that has no exact plan. Return None to have it traced exactly."""
        options = static, keep, len(operands)
        matches = []
        for key, stage in reversed(self._stages.items()):
            assert isinstance(key, tuple)
            assert isinstance(stage, SymbolicStage)
            resolved = stage.match(operands) if key[0] == options else None
            # Take the newest plan with a KV cache: it has the largest capacity, and the caller's KV cache has its
            # layout.
            if resolved is not None and stage.grows:
                key[1].wasted_traces = 0
                return stage, resolved
            if resolved is not None:
                matches.append((resolved.distance, key[1], stage, resolved))

        signature = (options, *operand_keys)
        runs = self._recent.count(signature)
        self._recent.append(signature)
        self._signatures += not runs
        if runs >= HOT_RUNS:
            return None
        if matches:
            distance, group, stage, resolved = min(matches, key=lambda match: match[0])
            if distance <= NEAR or self._signatures > FIRST_SIGNATURES:
                group.wasted_traces = 0
                return stage, resolved
        return self._trace(operands, static, options, keep=keep)

    def expect_shapes(self, operands: Sequence[AnyArray], static: Hashable, shapes: list[Shape], *, keep: bool) -> None:
        """Record `shapes` as if a recent call of the same group had had them."""
        self._group(operands, shapes, (static, keep, len(operands))).calls.append(shapes)

    def reset_failures(self) -> None:
        """Forget the wasted traces. Call this when the engine drops all plans before they could be reused."""
        for group in self._groups.values():
            group.wasted_traces = 0

    def _group(self, operands: Sequence[AnyArray], shapes: list[Shape], options: Hashable) -> _CallGroup:
        pairs = zip(operands, shapes, strict=True)
        patterns = [
            (x.dtype, isinstance(x, DeviceArray), *[min(size, MIN_SYMBOLIC_SIZE) for size in shape])
            for x, shape in pairs
        ]
        key = (options, *patterns)
        group = self._groups.setdefault(key, _CallGroup())
        self._groups.move_to_end(key)
        if len(self._groups) > MAX_CALL_GROUPS:
            self._groups.popitem(last=False)
        return group

    def _trace(
        self, operands: Sequence[AnyArray], static: Hashable, options: Hashable, *, keep: bool
    ) -> tuple[SymbolicStage, ResolvedSizes] | None:
        shapes = [operand.shape for operand in operands]
        group = self._group(operands, shapes, options)
        group.calls.append(shapes)
        symbolic_shapes = infer_symbolic_shapes(group.calls)
        if not symbolic_shapes.sources or group.wasted_traces >= MAX_WASTED_TRACES:
            return None
        try:
            with collector_paused():
                stage = SymbolicTracer(self._engine, operands, symbolic_shapes).trace(self._function, static, keep=keep)
        except Exception as error:
            if isinstance(error, DeviceError | PrecisionError) and not isinstance(
                error, OutOfMemoryError | LaunchError
            ):
                raise
            # If the model or the call is at fault, the exact trace raises the error again, with real sizes.
            _log.debug("no symbolic plan: %s", error, exc_info=True)
            group.wasted_traces += not isinstance(error, InputError)
            return None
        group.wasted_traces += 1
        self._plans_made += 1
        self._engine.plans.add(stage, self._stages, (options, group, self._plans_made))
        resolved = stage.match(operands)
        return None if resolved is None else (stage, resolved)
