"""A function of values that is traced once for each signature, and replayed from then on."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.core.graph import Value
from vkinfer.runtime.cache import Stage, contents_key
from vkinfer.runtime.drafts import Precedents
from vkinfer.runtime.engine import Engine
from vkinfer.runtime.tracer import Tracer

Function = Callable[[list[Value], Any], tuple[list[Value], Any]]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes thousands of objects and no cycles. They would set off collections that cost more than it does."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class TracedFunction:
    """Wraps `function(inputs, static) -> (outputs, extra)`, which must depend on nothing but its arguments."""

    def __init__(self, engine: Engine, function: Function) -> None:
        self.engine = engine
        self._function = function
        self._precedents = Precedents()

    def __call__(self, arrays: Sequence[Array], static: Hashable = None) -> tuple[list[Array], Any]:
        """Return the outputs as new arrays, and the function's `extra`."""
        with self.engine.lock:
            chain, results = self.run_stages(arrays, static, drafts=True)
        ending = chain[-1].ending
        assert ending is not None
        last = results[-1]
        return [
            last[source] if isinstance(source, int) else np.array(source) for source in ending.sources
        ], ending.extra

    def on(self, engine: Engine) -> "TracedFunction":
        """Return the same function, traced for `engine`."""
        return TracedFunction(engine, self._function)

    def run_stages(
        self, arrays: Sequence[Array], static: Hashable, *, drafts: bool = False
    ) -> tuple[list[Stage], list[list[Array]]]:
        """Run a call, tracing what no plan covers. Return its stages and their results. The caller holds the lock.

        Without `drafts`, every stage has its best kernels, however long their pipelines take.
        """
        plans = self.engine.plans
        key = (self._function, static, *[(array.shape, array.dtype) for array in arrays])
        chain: list[Stage] = []
        results: list[list[Array]] = []
        stage = plans.roots.get(key)
        try:
            while stage is not None:
                chain.append(stage)
                if stage.draft is not None:
                    self._improve(stage, now=not drafts)
                results.append(stage.run(arrays))
                if stage.ending is not None:
                    return chain, results
                stage = stage.following.get(contents_key(results[-1][0]))
            self._precedents.signatures += 1

            def trace() -> None:
                tracer = Tracer(self.engine, key, arrays, chain, results, precedents=self._precedents, borrow=drafts)
                with _collector_paused():
                    tracer.trace(self._function, static)

            try:
                trace()
                return chain, results
            except OutOfMemoryError:
                if len(plans) == len(chain):
                    raise
            # Outside the handler, since the error's traceback holds the buffers of the failed attempt.
            plans.touch(chain)
            plans.trim(keep=len(chain), most_stages=0)
            trace()
            return chain, results
        finally:
            plans.touch(chain)
            plans.trim(keep=len(chain))

    def _improve(self, stage: Stage, *, now: bool) -> None:
        draft, stage.draft = stage.draft, None
        assert draft is not None
        try:
            segment = draft.better(self.engine.device, self.engine.target, now=now)
        except OutOfMemoryError:
            return  # The draft gives the same results, and has its memory.
        if segment is not None:
            self.engine.plans.replace_segment(stage, segment)
        if not draft.is_final:
            stage.draft = draft
