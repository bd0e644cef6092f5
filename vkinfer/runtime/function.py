"""A function of values that is traced once for each signature, and replayed from then on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.core.graph import Value
from vkinfer.runtime.cache import Stage, contents_key
from vkinfer.runtime.engine import Engine
from vkinfer.runtime.tracer import Tracer

Function = Callable[[list[Value], Any], tuple[list[Value], Any]]


class TracedFunction:
    """Wraps `function(inputs, static) -> (outputs, extra)`, which must depend on nothing but its arguments."""

    def __init__(self, engine: Engine, function: Function) -> None:
        self.engine = engine
        self._function = function

    def __call__(self, arrays: Sequence[Array], static: Hashable = None) -> tuple[list[Array], Any]:
        """Return the outputs as new arrays, and the function's `extra`."""
        with self.engine.lock:
            chain, results = self.run_stages(arrays, static)
        ending = chain[-1].ending
        assert ending is not None
        last = results[-1]
        return [
            last[source] if isinstance(source, int) else np.array(source) for source in ending.sources
        ], ending.extra

    def run_stages(self, arrays: Sequence[Array], static: Hashable) -> tuple[list[Stage], list[list[Array]]]:
        """Run a call, tracing what no plan covers. Return its stages and their results. The caller holds the lock."""
        plans = self.engine.plans
        key = (self._function, static, *[(array.shape, array.dtype) for array in arrays])
        chain: list[Stage] = []
        results: list[list[Array]] = []
        stage = plans.roots.get(key)
        try:
            while stage is not None:
                chain.append(stage)
                results.append(stage.run(arrays))
                if stage.ending is not None:
                    return chain, results
                stage = stage.following.get(contents_key(results[-1][0]))
            try:
                Tracer(self.engine, key, arrays, chain, results).trace(self._function, static)
                return chain, results
            except OutOfMemoryError:
                if len(plans) == len(chain):
                    raise
            # Outside the handler, since the error's traceback holds the buffers of the failed attempt.
            plans.touch(chain)
            plans.trim(keep=len(chain), most_stages=0)
            Tracer(self.engine, key, arrays, chain, results).trace(self._function, static)
            return chain, results
        finally:
            plans.touch(chain)
            plans.trim(keep=len(chain))
