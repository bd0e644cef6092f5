"""A function of values that is traced once for each signature, and replayed from then on."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.errors import InputError, OutOfMemoryError, PrecisionError
from vkinfer.core.shapes import Shape
from vkinfer.kernels.base.task import Float32Fallback
from vkinfer.runtime.errors.pending import PendingError, raise_pending, still_pending
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray, ResultPlacement
from vkinfer.runtime.plans.base_tracer import Function, collector_paused
from vkinfer.runtime.plans.dynamic_shapes import DynamicShapes
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.exact_tracer import ExactTracer
from vkinfer.runtime.plans.plan_cache import Stage, contents_key
from vkinfer.runtime.plans.provisional import KernelChoiceCache

MAX_REPEATS = 6
"""A call that still overflows after this many rounds of widening switches the whole engine to float32."""

_READ_BACK = ResultPlacement()


def _propagate_errors(
    pending_errors: Sequence[PendingError], operands: Sequence[AnyArray], results: Sequence[AnyArray]
) -> None:
    """Attach a call's pending errors to the results that stay on the device. If any was read back, raise them now."""
    remaining = still_pending(pending_errors)
    if not remaining:
        return
    in_place = still_pending([error._replace(repeats=False) for error in remaining])
    existing = {operand.allocation for operand in operands if isinstance(operand, DeviceArray)}
    kept = [result.allocation for result in results if isinstance(result, DeviceArray)]
    for allocation in kept:
        allocation.pending_errors = in_place if allocation in existing else remaining
    if len(kept) < len(results):
        raise_pending(remaining)


class TracedFunction:
    """Wraps `function(inputs, static) -> (outputs, extra)`, which must depend on nothing but its arguments.

    A call's signature is its `static` argument, the shapes, dtypes and layouts of its operands, and where its
    results go.
    Without `allow_provisional`, a signature has its final kernels from its first call, so all its calls round in the
    same way. With both `allow_provisional` and `symbolic`, calls whose sizes keep changing share a symbolic plan.
    """

    def __init__(
        self, engine: Engine, function: Function, *, allow_provisional: bool = True, symbolic: bool = False
    ) -> None:
        self._dynamic_shapes = DynamicShapes(engine, function) if symbolic else None
        self._allow_provisional = allow_provisional
        self.engine = engine
        self._function = function
        self._choice_cache = KernelChoiceCache()

    def __call__(
        self,
        arrays: Sequence[AnyArray],
        static: Hashable = None,
        *,
        keep: bool = False,
        into: Sequence[DeviceArray] = (),
    ) -> tuple[list[Any], Any]:
        """Return the outputs, and the function's `extra`.

        The first outputs are written to the device arrays `into`, as if after all operands have been read, and those
        arrays are returned for them. The other outputs are new NumPy arrays, or with `keep` new device arrays. A call
        that reads nothing back does not wait for the device.
        """
        # A forked child must neither wait for the lock nor write feeds to memory that it shares with its parent.
        self.engine.device.queue.require_usable()
        placement = _READ_BACK
        if keep or into:
            arrays = [*arrays, *into]
            placement = ResultPlacement.of(arrays, len(into), keep=keep)
        with self.engine.lock:
            for target in into:
                target.allocation.prepare_write()
            chain, results = self.run_stages(
                arrays, static, allow_provisional=self._allow_provisional, placement=placement
            )
            self.engine.context.run_count += 1
            output_sources, segment, last = chain[-1].output_sources, chain[-1].segment, results[-1]
            status = None if segment is None else segment.status
        pending_errors = [error for x in arrays if type(x) is DeviceArray for error in x.allocation.pending_errors]
        if status is not None:
            pending_errors.append(PendingError(status, repeats=True))
        if pending_errors:
            _propagate_errors(pending_errors, arrays, [*into, *last])
        assert output_sources is not None
        outputs = [
            last[source] if isinstance(source, int) else self._constant_output(source, keep)
            for source in output_sources.sources
        ]
        return [*into, *outputs] if into else outputs, output_sources.extra

    def expect_shapes(self, arrays: Sequence[AnyArray], static: Hashable, shapes: list[Shape], *, keep: bool) -> None:
        """Announce that a similar call will have `shapes`, so that even the first call gets a symbolic plan."""
        if self._dynamic_shapes is not None:
            with self.engine.lock:
                self._dynamic_shapes.expect_shapes(arrays, static, shapes, keep=keep)

    def _constant_output(self, array: Array, keep: bool) -> AnyArray:
        """Return an output that no kernel computes. With `keep`, only empty tensors and strings are such outputs."""
        if keep and not array.dtype.hasobject:
            return DeviceArray.empty(self.engine.device, array.dtype, array.shape)
        return np.array(array)

    def _geometry(self, array: DeviceArray) -> Hashable:
        if array.allocation.device is not self.engine.device:
            theirs, ours = (f"device {d.info.index} ({d.info.name})" for d in (array.device, self.engine.device))
            raise InputError(f"a tensor on {theirs} cannot be used on {ours}: copy it there through the host")
        return array.geometry

    def on(self, engine: Engine) -> "TracedFunction":
        """Return the same function, traced for `engine`."""
        return TracedFunction(engine, self._function, allow_provisional=self._allow_provisional)

    def run_stages(
        self,
        arrays: Sequence[AnyArray],
        static: Hashable,
        *,
        allow_provisional: bool = False,
        placement: ResultPlacement = _READ_BACK,
    ) -> tuple[list[Stage], list[list[Array]]]:
        """Run a call, tracing whatever no cached plan covers. Return its stages and their results.

        The caller must hold the engine's lock. Without `allow_provisional`, every stage has its best kernels, however
        long their pipelines take to build. A call that overflows float16 is compiled and run again, unless it has
        written over its own operands.
        """
        engine, repeats, weights = self.engine, 0, []
        if engine.context.overflows:
            # Holding the weights keeps them on the device while the old plans are replaced.
            weights += engine.weights.buffers()
            self._widen()
        while True:
            try:
                return self._run_stages(arrays, static, allow_provisional, placement)
            except PrecisionError:
                weights += engine.weights.buffers()
                repeats += 1
                if repeats == MAX_REPEATS:
                    engine.context.overflows.append(Float32Fallback(everything=True))
                if not self._widen() or any(len(aliases) > 1 for aliases in placement.sharing):
                    raise

    def _widen(self) -> bool:
        if self._dynamic_shapes is not None:
            self._dynamic_shapes.reset_failures()
        return self.engine.widen()

    def _run_stages(
        self, arrays: Sequence[AnyArray], static: Hashable, allow_provisional: bool, placement: ResultPlacement
    ) -> tuple[list[Stage], list[list[Array]]]:
        plans = self.engine.plans
        operand_keys = [self._geometry(x) if isinstance(x, DeviceArray) else (x.shape, x.dtype) for x in arrays]
        key = (self._function, static, placement, *operand_keys)
        chain: list[Stage] = []
        results: list[list[Array]] = []
        stage = plans.roots.get(key)
        try:
            if self._dynamic_shapes is not None and allow_provisional and stage is None and not placement.sharing:
                found = self._dynamic_shapes.find(arrays, operand_keys, static, keep=placement.keep)
                if found is not None:
                    chain.append(found[0])
                    return chain, [found[0].run_resolved(arrays, found[1])]
            while stage is not None:
                chain.append(stage)
                if stage.provisional is not None:
                    self._improve(stage, now=not allow_provisional)
                results.append(stage.run(arrays))
                if stage.output_sources is not None:
                    return chain, results
                stage = stage.children.get(contents_key(results[-1][0]))
            self._choice_cache.signatures += 1

            def trace() -> None:
                tracer = ExactTracer(
                    self.engine,
                    key,
                    arrays,
                    chain,
                    results,
                    choice_cache=self._choice_cache,
                    borrow=allow_provisional,
                    placement=placement,
                )
                with collector_paused():
                    tracer.trace(self._function, static)

            try:
                trace()
                return chain, results
            except OutOfMemoryError:
                if len(plans) == len(chain):
                    raise
            # Evict the other plans and try again. This is outside the handler, since the error's traceback holds the
            # buffers of the failed attempt.
            plans.touch(chain)
            plans.trim(keep=len(chain), max_stages=0)
            trace()
            return chain, results
        finally:
            plans.touch(chain)
            plans.trim(keep=len(chain))

    def _improve(self, stage: Stage, *, now: bool) -> None:
        provisional, stage.provisional = stage.provisional, None
        assert provisional is not None
        try:
            segment = provisional.improved_segment(self.engine.device, self.engine.target, now=now)
        except OutOfMemoryError:
            return  # The provisional plan gives the same results, and already has its memory.
        if segment is not None:
            self.engine.plans.replace_segment(stage, segment)
        if not provisional.is_final:
            stage.provisional = provisional
