"""Traces one call with the sizes that vary left unknown."""

from collections.abc import Hashable, Sequence

from vkinfer.compiler import compile_graph
from vkinfer.compiler.inplace import StridedInput
from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, empty, placeholder, walk
from vkinfer.core.sizes import NotGeneralError, hint, most, varies
from vkinfer.ops.caches import Settle
from vkinfer.runtime.cache import contents_key
from vkinfer.runtime.engine import Engine
from vkinfer.runtime.general import GeneralStage, Interface
from vkinfer.runtime.growing import Cache, extended, room_for
from vkinfer.runtime.resident import Operand, Resident, on_host
from vkinfer.runtime.segment import Segment, varying_sizes
from vkinfer.runtime.starts import Starts, follows_from
from vkinfer.runtime.templates import Templates
from vkinfer.runtime.tracing import Function, Tracing, ending_of

SPARE_BYTES = 128 << 20
"""A plan has room for tensors twice the size of the traced call's, and this much more if memory is plentiful."""
SPARE_SHARE = 32


class GeneralTracer(Tracing):
    """Makes one stage, or raises. A graph that must be cut is not general: what is read back would decide its sizes."""

    def __init__(self, engine: Engine, operands: Sequence[Operand], templates: Templates) -> None:
        super().__init__(engine)
        self._operands = operands
        self._templates = templates
        self._pinned: dict[int, Hashable] = {}

    def trace(self, function: Function, static: Hashable, *, keep: bool) -> GeneralStage:
        """Return the stage, which has not run yet."""
        inputs = [self._input(index) for index in range(len(self._operands))]
        computed, ending = ending_of(*self._call(function, inputs, static), keep=keep)
        pasts = self._pasts(computed) if keep else {}
        # Beside caches that grow, those that are only handed on are not copied either.
        passed = {
            n: self._feeds[x] for n, x in enumerate(computed) if pasts and x in self._feeds and self._is_resident(x)
        }
        computed = [value for number, value in enumerate(computed) if number not in passed]
        self._make_room(computed, [value for value in inputs if value not in pasts])

        # Residents that vary cannot be bound where they lie, since a binding has room for the largest size.
        caches = {grown: Cache(self._feeds[past], room_for(grown)) for past, grown in pasts.items()}
        given: dict[Value, Value] = {
            past: StridedInput(caches[grown].whole._replace(shape=past.shape)) for past, grown in pasts.items()
        }
        feeds = self._feeds | {stand_in: self._feeds[past] for past, stand_in in given.items()}
        fixed = [value for value in computed if not varies(value.size)]
        varying = [value for value in computed if varies(value.size) and value not in caches]
        device = self._engine.device
        plan = compile_graph(fixed + varying, self._engine.target, given, growing=list(caches))
        copied = {
            value: device.allocate(storage.nbytes)
            for value, storage in plan.inputs.items()
            if not isinstance(value, StridedInput) and self._is_resident(value)
        }
        segment = Segment(self._engine, plan, earlier=copied, feeds=feeds, results=fixed, keep=keep)
        segment.nbytes += sum(buffer.size for buffer in copied.values())
        settled = [cache for cache in caches if isinstance(cache.op, Settle)]
        starts = Starts(settled, self._feeds) if settled else None
        sizes = varying_sizes(plan) + (starts.sizes if starts else [])
        interface = Interface(
            self._pinned,
            {feeds[value]: buffer for value, buffer in copied.items()},
            computed,
            caches,
            segment.outputs[len(segment.outputs) - len(varying) :],
            keep,
            passed,
            starts,
        )
        return GeneralStage(device, segment, ending, self._operands, self._templates, interface, sizes)

    def _is_resident(self, feed: Value) -> bool:
        return self._is_operand(feed) and isinstance(self._operands[self._feeds[feed]], Resident)

    def _input(self, index: int) -> Value:
        operand, shape = self._operands[index], self._templates.shapes[index]
        if operand.dtype.hasobject:
            raise NotGeneralError("strings are computed on the host")
        if operand.size == 0:
            return empty(operand.dtype, shape)
        in_place = isinstance(operand, Resident) and not any(map(varies, shape))
        value = StridedInput(operand.geometry) if in_place else placeholder(operand.dtype, shape)  # type: ignore[union-attr]
        self._feeds[value] = index
        return value

    def _pasts(self, outputs: Sequence[Value]) -> dict[Value, Value]:
        """Find the residents that an output extends, each with the first output that does."""
        pasts: dict[Value, Value] = {}
        # Settling in place must come after every read of the cache, so nothing may depend on it.
        read = {operand for value in walk(outputs, lambda value: value.is_constant) for operand in value.inputs}
        for output in outputs:
            settles = isinstance(output.op, Settle)
            if settles and (output in read or not follows_from(output.inputs[1], self._is_operand)):
                continue
            past = extended(output)
            if past in self._feeds and self._is_resident(past):
                pasts.setdefault(past, output)
        return pasts

    def _make_room(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Narrow the sizes that the plan serves until their memory is reasonable, and none needs splitting anew."""
        device = self._engine.device
        outer = [value.size * value.dtype.itemsize for value in (*inputs, *outputs) if varies(value.size)]
        values = walk(outputs, lambda value: value.is_constant)
        if not all(value.is_constant or hint(value.size) for value in values):
            raise NotGeneralError("an empty tensor varies in size, and no concatenation has dropped it")
        inner = {value.size * value.dtype.itemsize for value in values if varies(value.size)}
        now = sum(map(hint, outer)) + max(map(hint, inner), default=0)
        allowed = 2 * now + min(SPARE_BYTES, device.info.memory_bytes // SPARE_SHARE)
        limit = self._engine.target.traits.max_binding_bytes
        if max(map(hint, inner), default=0) > limit:
            raise NotGeneralError("a tensor must be split")
        while (largest := max(map(most, inner), default=0)) > limit or sum(map(most, outer)) + largest > allowed:
            if not self._templates.family.tighten():
                break

    def _pin(self, index: int) -> Array:
        if any(map(varies, self._templates.shapes[index])):
            raise NotGeneralError("the contents of an input that varies in size are needed")
        contents = on_host(self._operands[index])
        self._pinned[index] = contents_key(contents)
        return contents

    def _cut(self, value: Value) -> Array:
        raise NotGeneralError("the contents of a computed value are needed")
