"""Traces one call for its exact sizes, with a graph break wherever the trace needs the contents of a value."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.compiler.codegen.inplace import Destination, StridedInput
from vkinfer.core.dtypes import Array
from vkinfer.core.errors import InputError, ShapeError
from vkinfer.core.graph import Value, constant, placeholder, walk
from vkinfer.gpu import Buffer
from vkinfer.runtime.execute.segment import Segment
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray, ResultPlacement
from vkinfer.runtime.plans.base_tracer import BaseTracer, Function, split_outputs
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.plan_cache import OutputSources, Stage, contents_key
from vkinfer.runtime.plans.provisional import KernelChoiceCache, ProvisionalPlan


class ExactTracer(BaseTracer):
    """Traces, compiles and runs a call as a chain of stages.

    `chain` and `results` hold the cached stages that this call has run already. Tracing is deterministic, so the trace
    reaches those stages again in order, and only the ones after them are compiled. They are appended to both lists.
    """

    def __init__(
        self,
        engine: Engine,
        key: Hashable,
        arrays: Sequence[AnyArray],
        chain: list[Stage],
        results: list[list[Array]],
        *,
        choice_cache: KernelChoiceCache,
        borrow: bool,
        placement: ResultPlacement,
    ) -> None:
        super().__init__(engine)
        self._key = key
        self._arrays = arrays
        self._chain = chain
        self._results = results
        self._choice_cache = choice_cache
        self._borrow = borrow
        self._placement = placement
        self._position = 0
        self._on_device: dict[Value, Buffer] = {}
        """The buffers in which earlier stages left their results and their feeds."""

    def trace(self, function: Function, static: Hashable) -> None:
        """Trace and run the function. Afterwards the chain's last stage has its `output_sources`."""
        keep, count = self._placement.keep, len(self._arrays) - len(self._placement.sharing)
        inputs = [self._input(index, array) for index, array in enumerate(self._arrays[:count])]
        outputs, extra = self._call(function, inputs, static)
        written = self._written(outputs, count)
        computed, sources = split_outputs(outputs[len(self._placement.sharing) :], extra, keep=keep)
        self._advance(
            lambda: (
                self._stage(computed, [], sources, written) if computed or written else Stage(output_sources=sources)
            )
        )

    def _written(self, outputs: Sequence[Value], first_index: int) -> dict[int, tuple[Value, Destination]]:
        """Pair the first outputs with the device arrays that they are written into, keyed by operand index."""
        sharing, inputs = self._placement.sharing, {index: value for value, index in self._feeds.items()}
        if len(outputs) < len(sharing):
            raise InputError(f"{len(outputs)} results cannot fill {len(sharing)} tensors")
        written = {}
        for index, (value, aliases) in enumerate(zip(outputs, sharing, strict=False), first_index):
            target = self._arrays[index]
            assert isinstance(target, DeviceArray)
            if (value.dtype, value.shape) != (target.dtype, target.shape):
                given, wanted = (f"{x.dtype}{list(x.shape)}" for x in (value, target))
                raise ShapeError(f"cannot write {given} to a tensor of {wanted}")
            if value.size:
                read = {inputs[other]: aligned for other, aligned in aliases if other in inputs}
                written[index] = value, Destination(target.geometry, aliases[0][0], read)
        return written

    def _input(self, index: int, array: AnyArray) -> Value:
        if array.size == 0:
            return constant(np.empty(array.shape, array.dtype))
        if array.dtype.hasobject:
            return constant(self._guard_on_contents(index))
        value = (
            StridedInput(array.geometry) if isinstance(array, DeviceArray) else placeholder(array.dtype, array.shape)
        )
        self._feeds[value] = index
        return value

    def _guard_on_contents(self, index: int) -> Array:
        return self._advance(lambda: Stage(feed=index))[1][0]

    def _graph_break(self, value: Value) -> Array:
        """Run the graph up to `value`. Intermediate results that the rest of the trace may use stay on the device."""

        def exists(other: Value) -> bool:
            return other.is_constant or other in self._stand_ins

        needed = {other for other in walk([value], exists) if other.op is not None and not exists(other)}
        live = [other for scope in self.live for other in scope()]
        reached = walk(live, lambda other: exists(other) or other in needed)
        kept = [other for other in reached if other in needed and other is not value]
        stage, results = self._advance(lambda: self._stage([value], kept))
        assert stage.segment is not None
        for other, buffer in zip([value, *kept], stage.segment.outputs, strict=True):
            stand_in = self._stand_ins[other] = placeholder(other.dtype, other.shape)
            self._on_device[stand_in] = buffer
        fed = stage.segment.fed
        self._on_device.update({feed: fed[index] for feed, index in self._feeds.items() if index in fed})
        return results[0]

    def _stage(
        self,
        results: Sequence[Value],
        kept: Sequence[Value],
        sources: OutputSources | None = None,
        written: Mapping[int, tuple[Value, Destination]] = {},
    ) -> Stage:
        # A provisional plan outlives the trace. So it must refer only to what this stage reads, and not to the tracer,
        # which holds the call's arrays.
        roots = [*results, *kept, *[value for value, _ in written.values()]]
        context, feeds = self._engine.context, self._feeds
        keep, into = self._placement.keep and sources is not None, list(written)
        earlier = self._stand_ins
        reached = walk(roots, lambda value: value.is_constant or value in earlier) if self._on_device else []
        given = {value: earlier[value] for value in reached if value in earlier}
        buffers = {value: self._on_device[value] for value in (*reached, *given.values()) if value in self._on_device}

        def make_segment(plan: Plan) -> Segment:
            return Segment(context, plan, earlier=buffers, feeds=feeds, results=results, keep=keep, into=into)

        fed_elements = sum(value.size for value in (*feeds, *given))
        provisional = ProvisionalPlan(
            self._choice_cache,
            roots,
            given,
            make_segment,
            fed_elements,
            [destination for _, destination in written.values()],
        )
        segment = provisional.initial_segment(self._engine.target, borrow=self._borrow)
        return Stage(segment=segment, output_sources=sources, provisional=None if provisional.is_final else provisional)

    def _advance(self, make: Callable[[], Stage]) -> tuple[Stage, list[Array]]:
        """Return the next stage and its results, making and running it if this call has not."""
        if self._position == len(self._chain):
            stage = make()
            results = stage.run(self._arrays)
            if self._chain:
                self._engine.plans.add(stage, self._chain[-1].children, contents_key(self._results[-1][0]))
            else:
                self._engine.plans.add(stage, self._engine.plans.roots, self._key)
            self._chain.append(stage)
            self._results.append(results)
        self._position += 1
        return self._chain[self._position - 1], self._results[self._position - 1]
