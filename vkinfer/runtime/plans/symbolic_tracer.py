"""Traces one call with the sizes that vary left unknown."""

from collections.abc import Hashable, Sequence

from vkinfer.compiler import compile_graph
from vkinfer.compiler.codegen.inplace import StridedInput
from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, empty, placeholder, walk
from vkinfer.core.symbolic import NotSymbolicError, hint, is_symbolic, upper_bound
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.runtime.execute.binding import symbolic_sizes
from vkinfer.runtime.execute.segment import Segment
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray, on_host
from vkinfer.runtime.memory.kv_cache import GrowingKVCache, extended, room_for
from vkinfer.runtime.memory.token_starts import TokenStarts, is_host_computable
from vkinfer.runtime.plans.base_tracer import BaseTracer, Function, output_sources
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.plan_cache import contents_key
from vkinfer.runtime.plans.symbolic_shapes import SymbolicShapes
from vkinfer.runtime.plans.symbolic_stage import SymbolicInterface, SymbolicStage

SPARE_BYTES = 128 << 20
"""A plan has room for tensors twice the size of the traced call's, and this much more if memory is plentiful."""
SPARE_SHARE = 32


class SymbolicTracer(BaseTracer):
    """Makes one stage, or raises. A graph that must be cut is not general: what is read back would decide its sizes."""

    def __init__(self, engine: Engine, operands: Sequence[AnyArray], symbolic_shapes: SymbolicShapes) -> None:
        super().__init__(engine)
        self._operands = operands
        self._symbolic_shapes = symbolic_shapes
        self._pinned: dict[int, Hashable] = {}

    def trace(self, function: Function, static: Hashable, *, keep: bool) -> SymbolicStage:
        """Return the stage, which has not run yet."""
        inputs = [self._input(index) for index in range(len(self._operands))]
        computed, ending = output_sources(*self._call(function, inputs, static), keep=keep)
        pasts = self._pasts(computed) if keep else {}
        # Beside caches that grow, those that are only handed on are not copied either.
        passed = {
            n: self._feeds[x] for n, x in enumerate(computed) if pasts and x in self._feeds and self._is_device_array(x)
        }
        computed = [value for number, value in enumerate(computed) if number not in passed]
        self._make_room(computed, [value for value in inputs if value not in pasts])

        # Residents that vary cannot be bound where they lie, since a binding has room for the largest size.
        caches = {grown: GrowingKVCache(self._feeds[past], room_for(grown)) for past, grown in pasts.items()}
        given: dict[Value, Value] = {
            past: StridedInput(caches[grown].whole._replace(shape=past.shape)) for past, grown in pasts.items()
        }
        feeds = self._feeds | {stand_in: self._feeds[past] for past, stand_in in given.items()}
        fixed = [value for value in computed if not is_symbolic(value.size)]
        varying = [value for value in computed if is_symbolic(value.size) and value not in caches]
        device = self._engine.device
        plan = compile_graph(fixed + varying, self._engine.target, given, growing=list(caches))
        copied = {
            value: device.allocate(storage.nbytes)
            for value, storage in plan.inputs.items()
            if not isinstance(value, StridedInput) and self._is_device_array(value)
        }
        segment = Segment(self._engine.context, plan, earlier=copied, feeds=feeds, results=fixed, keep=keep)
        segment.nbytes += sum(buffer.size for buffer in copied.values())
        settled = [cache for cache in caches if isinstance(cache.op, CompactKV)]
        starts = TokenStarts(settled, self._feeds) if settled else None
        sizes = symbolic_sizes(plan) + (starts.sizes if starts else [])
        interface = SymbolicInterface(
            self._pinned,
            {feeds[value]: buffer for value, buffer in copied.items()},
            computed,
            caches,
            segment.outputs[len(segment.outputs) - len(varying) :],
            keep,
            passed,
            starts,
        )
        return SymbolicStage(device, segment, ending, self._operands, self._symbolic_shapes, interface, sizes)

    def _is_device_array(self, feed: Value) -> bool:
        return self._is_operand(feed) and isinstance(self._operands[self._feeds[feed]], DeviceArray)

    def _input(self, index: int) -> Value:
        operand, shape = self._operands[index], self._symbolic_shapes.shapes[index]
        if operand.dtype.hasobject:
            raise NotSymbolicError("strings are computed on the host")
        if operand.size == 0:
            return empty(operand.dtype, shape)
        in_place = isinstance(operand, DeviceArray) and not any(map(is_symbolic, shape))
        value = StridedInput(operand.geometry) if in_place else placeholder(operand.dtype, shape)  # type: ignore[union-attr]
        self._feeds[value] = index
        return value

    def _pasts(self, outputs: Sequence[Value]) -> dict[Value, Value]:
        """Find the residents that an output extends, each with the first output that does."""
        pasts: dict[Value, Value] = {}
        # Settling in place must come after every read of the cache, so nothing may depend on it.
        read = {operand for value in walk(outputs, lambda value: value.is_constant) for operand in value.inputs}
        for output in outputs:
            settles = isinstance(output.op, CompactKV)
            if settles and (output in read or not is_host_computable(output.inputs[1], self._is_operand)):
                continue
            past = extended(output)
            if past in self._feeds and self._is_device_array(past):
                pasts.setdefault(past, output)
        return pasts

    def _make_room(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Narrow the sizes that the plan serves until their memory is reasonable, and none needs splitting anew."""
        device = self._engine.device
        outer = [value.size * value.dtype.itemsize for value in (*inputs, *outputs) if is_symbolic(value.size)]
        values = walk(outputs, lambda value: value.is_constant)
        if not all(value.is_constant or hint(value.size) for value in values):
            raise NotSymbolicError("an empty tensor varies in size, and no concatenation has dropped it")
        inner = {value.size * value.dtype.itemsize for value in values if is_symbolic(value.size)}
        now = sum(map(hint, outer)) + max(map(hint, inner), default=0)
        allowed = 2 * now + min(SPARE_BYTES, device.info.memory_bytes // SPARE_SHARE)
        limit = self._engine.target.traits.max_binding_bytes
        if max(map(hint, inner), default=0) > limit:
            raise NotSymbolicError("a tensor must be split")
        while (largest := max(map(upper_bound, inner), default=0)) > limit or sum(
            map(upper_bound, outer)
        ) + largest > allowed:
            if not self._symbolic_shapes.shape_env.tighten():
                break

    def _pin(self, index: int) -> Array:
        if any(map(is_symbolic, self._symbolic_shapes.shapes[index])):
            raise NotSymbolicError("the contents of an input that varies in size are needed")
        contents = on_host(self._operands[index])
        self._pinned[index] = contents_key(contents)
        return contents

    def _cut(self, value: Value) -> Array:
        raise NotSymbolicError("the contents of a computed value are needed")
