"""Decides which calls get a general plan, and which one.

The first call of a form is planned for its exact sizes, since many programs never change them. From the second set of
sizes on, what has changed is left unknown. Sizes that then keep coming back get an exact plan after all.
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
"""Sizes are hot if `HOT_RUNS` of so many calls have had them."""
REMEMBERED_CALLS = 4
MAX_WASTED = 3
"""A form is given up after so many traces in a row that failed, or whose plans served no other call."""
MAX_FORMS = 256

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Form:
    """The calls that differ only in sizes of two or more."""

    calls: deque[list[Shape]] = field(default_factory=lambda: deque(maxlen=REMEMBERED_CALLS))
    wasted: int = 0


class DynamicShapes:
    """The general plans of one function."""

    def __init__(self, engine: Engine, function: Function) -> None:
        self._engine = engine
        self._function = function
        self._forms: OrderedDict[Hashable, _Form] = OrderedDict()
        self._stages: dict[Hashable, Stage] = {}
        """By what their calls have in common, their form and a number. The engine's cache evicts them."""
        self._made = 0
        self._recent: deque[Hashable] = deque(maxlen=RECENT_CALLS)
        self._signatures = 0

    def find(
        self, operands: Sequence[AnyArray], kinds: Sequence[Hashable], static: Hashable, *, keep: bool
    ) -> tuple[SymbolicStage, ResolvedSizes] | None:
        """Return a general plan for a call that has no exact one, or None if it should get that."""
        common = static, keep, len(operands)
        matches = []
        for key, stage in reversed(self._stages.items()):
            assert isinstance(key, tuple)
            assert isinstance(stage, SymbolicStage)
            sized = stage.match(operands) if key[0] == common else None
            if sized is not None and stage.grows:  # The latest has the most room, and holds the caches so far.
                key[1].wasted = 0
                return stage, sized
            if sized is not None:
                matches.append((sized.distance, key[1], stage, sized))

        signature = (common, *kinds)
        runs = self._recent.count(signature)
        self._recent.append(signature)
        self._signatures += not runs
        if runs >= HOT_RUNS:
            return None
        if matches:
            distance, form, stage, sized = min(matches, key=lambda match: match[0])
            if distance <= NEAR or self._signatures > FIRST_SIGNATURES:
                form.wasted = 0
                return stage, sized
        return self._trace(operands, static, common, keep=keep)

    def expect_shapes(self, operands: Sequence[AnyArray], static: Hashable, shapes: list[Shape], *, keep: bool) -> None:
        """Count a call with these shapes among the latest of its form."""
        self._form(operands, shapes, (static, keep, len(operands))).calls.append(shapes)

    def reset_failures(self) -> None:
        """Say that the engine has dropped all plans, so that none of them counts as wasted."""
        for form in self._forms.values():
            form.wasted = 0

    def _form(self, operands: Sequence[AnyArray], shapes: list[Shape], common: Hashable) -> _Form:
        pairs = zip(operands, shapes, strict=True)
        outlines = [
            (x.dtype, isinstance(x, DeviceArray), *[min(size, MIN_SYMBOLIC_SIZE) for size in shape])
            for x, shape in pairs
        ]
        key = (common, *outlines)
        form = self._forms.setdefault(key, _Form())
        self._forms.move_to_end(key)
        if len(self._forms) > MAX_FORMS:
            self._forms.popitem(last=False)
        return form

    def _trace(
        self, operands: Sequence[AnyArray], static: Hashable, common: Hashable, *, keep: bool
    ) -> tuple[SymbolicStage, ResolvedSizes] | None:
        shapes = [operand.shape for operand in operands]
        form = self._form(operands, shapes, common)
        form.calls.append(shapes)
        symbolic_shapes = infer_symbolic_shapes(form.calls)
        if not symbolic_shapes.sources or form.wasted >= MAX_WASTED:
            return None
        try:
            with collector_paused():
                stage = SymbolicTracer(self._engine, operands, symbolic_shapes).trace(self._function, static, keep=keep)
        except Exception as error:
            if isinstance(error, DeviceError | PrecisionError) and not isinstance(
                error, OutOfMemoryError | LaunchError
            ):
                raise
            # Any fault of the model or the call is raised again, with real sizes, by the exact trace.
            _log.debug("no general plan: %s", error, exc_info=True)
            form.wasted += not isinstance(error, InputError)
            return None
        form.wasted += 1
        self._made += 1
        self._engine.plans.add(stage, self._stages, (common, form, self._made))
        sized = stage.match(operands)
        return None if sized is None else (stage, sized)
