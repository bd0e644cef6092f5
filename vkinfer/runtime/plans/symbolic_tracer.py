"""Traces one call with symbolic sizes."""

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
from vkinfer.runtime.memory.kv_cache import GrowingKVCache, capacity_for, extended_input
from vkinfer.runtime.memory.token_starts import TokenStarts, is_host_computable
from vkinfer.runtime.plans.base_tracer import BaseTracer, Function, split_outputs
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.plan_cache import contents_key
from vkinfer.runtime.plans.symbolic_shapes import SymbolicShapes
from vkinfer.runtime.plans.symbolic_stage import SymbolicInterface, SymbolicStage

HEADROOM_BYTES = 128 << 20
"""A plan may take twice the memory of the traced call's tensors, and this much more."""
HEADROOM_DIVISOR = 32
"""The headroom is also at most the device's memory divided by this."""


class SymbolicTracer(BaseTracer):
    """Makes a single stage, or raises `NotSymbolicError`.

    Graph breaks are not supported, since a value that is read back could decide the sizes after it.
    """

    def __init__(self, engine: Engine, operands: Sequence[AnyArray], symbolic_shapes: SymbolicShapes) -> None:
        super().__init__(engine)
        self._operands = operands
        self._symbolic_shapes = symbolic_shapes
        self._content_guards: dict[int, Hashable] = {}

    def trace(self, function: Function, static: Hashable, *, keep: bool) -> SymbolicStage:
        """Return the stage, which has not run yet."""
        inputs = [self._input(index) for index in range(len(self._operands))]
        computed, sources = split_outputs(*self._call(function, inputs, static), keep=keep)
        pasts = self._pasts(computed) if keep else {}
        # In a plan with a growing KV cache, an operand that is returned unchanged, such as an encoder's keys, is not
        # copied to an output.
        passed_through = {
            n: self._feeds[x] for n, x in enumerate(computed) if pasts and x in self._feeds and self._is_device_array(x)
        }
        computed = [value for number, value in enumerate(computed) if number not in passed_through]
        self._bound_sizes(computed, [value for value in inputs if value not in pasts])

        # A binding covers the largest size, so a device array of symbolic shape cannot be bound in place. A KV cache
        # gets a buffer of that capacity, and other arrays are copied.
        caches = {grown: GrowingKVCache(self._feeds[past], capacity_for(grown)) for past, grown in pasts.items()}
        given: dict[Value, Value] = {
            past: StridedInput(caches[grown].capacity._replace(shape=past.shape)) for past, grown in pasts.items()
        }
        feeds = self._feeds | {stand_in: self._feeds[past] for past, stand_in in given.items()}
        exact = [value for value in computed if not is_symbolic(value.size)]
        symbolic = [value for value in computed if is_symbolic(value.size) and value not in caches]
        device = self._engine.device
        plan = compile_graph(exact + symbolic, self._engine.target, given, growing=list(caches))
        copied = {
            value: device.allocate(storage.nbytes)
            for value, storage in plan.inputs.items()
            if not isinstance(value, StridedInput) and self._is_device_array(value)
        }
        segment = Segment(self._engine.context, plan, earlier=copied, feeds=feeds, results=exact, keep=keep)
        segment.nbytes += sum(buffer.size for buffer in copied.values())
        compacted = [cache for cache in caches if isinstance(cache.op, CompactKV)]
        starts = TokenStarts(compacted, self._feeds) if compacted else None
        sizes = symbolic_sizes(plan) + (starts.sizes if starts else [])
        interface = SymbolicInterface(
            self._content_guards,
            {feeds[value]: buffer for value, buffer in copied.items()},
            computed,
            caches,
            segment.outputs[len(segment.outputs) - len(symbolic) :],
            keep,
            passed_through,
            starts,
        )
        return SymbolicStage(device, segment, sources, self._operands, self._symbolic_shapes, interface, sizes)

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
        """Find the KV caches: map each device array that an output appends to, to the first such output."""
        pasts: dict[Value, Value] = {}
        # Compacting in place must come after every read of the KV cache, so no value may depend on its result.
        read = {operand for value in walk(outputs, lambda value: value.is_constant) for operand in value.inputs}
        for output in outputs:
            compacts = isinstance(output.op, CompactKV)
            if compacts and (output in read or not is_host_computable(output.inputs[1], self._is_operand)):
                continue
            past = extended_input(output)
            if past in self._feeds and self._is_device_array(past):
                pasts.setdefault(past, output)
        return pasts

    def _bound_sizes(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Lower the variables' upper bounds until the plan's memory is reasonable, and every tensor fits a binding."""
        device = self._engine.device
        interface_bytes = [
            value.size * value.dtype.itemsize for value in (*inputs, *outputs) if is_symbolic(value.size)
        ]
        values = walk(outputs, lambda value: value.is_constant)
        if not all(value.is_constant or hint(value.size) for value in values):
            raise NotSymbolicError("an empty tensor varies in size, and no concatenation has dropped it")
        tensor_bytes = {value.size * value.dtype.itemsize for value in values if is_symbolic(value.size)}
        traced_bytes = sum(map(hint, interface_bytes)) + max(map(hint, tensor_bytes), default=0)
        allowed = 2 * traced_bytes + min(HEADROOM_BYTES, device.info.memory_bytes // HEADROOM_DIVISOR)
        limit = self._engine.target.traits.max_binding_bytes
        if max(map(hint, tensor_bytes), default=0) > limit:
            raise NotSymbolicError("a tensor must be split")
        while (largest := max(map(upper_bound, tensor_bytes), default=0)) > limit or sum(
            map(upper_bound, interface_bytes)
        ) + largest > allowed:
            if not self._symbolic_shapes.shape_env.tighten():
                break

    def _guard_on_contents(self, index: int) -> Array:
        if any(map(is_symbolic, self._symbolic_shapes.shapes[index])):
            raise NotSymbolicError("the contents of an input that varies in size are needed")
        contents = on_host(self._operands[index])
        self._content_guards[index] = contents_key(contents)
        return contents

    def _graph_break(self, value: Value) -> Array:
        raise NotSymbolicError("the contents of a computed value are needed")
