"""A recorded plan that serves a range of sizes. A call rewrites its parameters, and traces and records nothing."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkinfer.core.dtypes import Array, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, dense_strides
from vkinfer.core.symbolic import is_symbolic
from vkinfer.gpu import Buffer, Copy, Device, Span
from vkinfer.runtime.execute.results import typed
from vkinfer.runtime.execute.segment import Segment
from vkinfer.runtime.memory.copying import copy_into
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray, on_host
from vkinfer.runtime.memory.kv_cache import GrowingKVCache, can_copy, copies_of
from vkinfer.runtime.memory.token_starts import TokenStarts
from vkinfer.runtime.plans.plan_cache import OutputSources, Stage, contents_key
from vkinfer.runtime.plans.symbolic_shapes import SymbolicShapes


class SymbolicInterface(NamedTuple):
    """How a call's operands reach a general plan, and how its outputs leave."""

    pinned: Mapping[int, Hashable]
    """The contents that some operands must have, by their places."""
    copied: Mapping[int, Buffer]
    """The buffers to which the residents that vary, but for caches, are copied."""
    outputs: Sequence[Value]
    caches: Mapping[Value, GrowingKVCache]
    buffers: Sequence[Buffer]
    """Where the other outputs that vary lie."""
    keep: bool
    passed: Mapping[int, int]
    """The results that are operands as they came, and not among `outputs`: the place of each, and its operand's."""
    starts: TokenStarts | None
    """Set if a call may put new tokens where the past of its caches lies."""


class ResolvedSizes(NamedTuple):
    """What follows from one call's sizes."""

    shapes: list[Shape]
    sizes: Mapping[int, int]
    distance: float
    """The greatest ratio between a variable and its value in the trace."""


class _Output(NamedTuple):
    dtype: DType
    shape: int | None
    """Its place among the shapes that vary."""
    cache: GrowingKVCache | None


class SymbolicStage(Stage):
    """The only stage of its calls."""

    segment: Segment

    def __init__(
        self,
        device: Device,
        segment: Segment,
        ending: OutputSources,
        operands: Sequence[AnyArray],
        symbolic_shapes: SymbolicShapes,
        interface: SymbolicInterface,
        sizes: Sequence[int],
    ) -> None:
        super().__init__(segment=segment, ending=ending)
        self.runs = 0
        self.grows = bool(interface.caches)
        self._device = device
        self._pinned, self._copied, self._keep = interface.pinned, interface.copied, interface.keep
        self._held: Mapping[int, Hashable] = {}
        self._passed, self._starts = interface.passed, interface.starts
        self._sources = symbolic_shapes.sources
        self._hints = [operands[place].shape[axis] for place, axis in self._sources]

        shapes: dict[Shape, int] = {}

        def place_of(shape: Shape) -> int | None:
            return shapes.setdefault(shape, len(shapes)) if any(map(is_symbolic, shape)) else None

        self._operands = [
            (type(operand) is DeviceArray, operand.dtype, place_of(shape), _kind(operand))
            for operand, shape in zip(operands, symbolic_shapes.shapes, strict=True)
        ]
        self._outputs = [_Output(x.dtype, place_of(x.shape), interface.caches.get(x)) for x in interface.outputs]
        self._shapes = list(shapes)
        extents = [size for shape in shapes for size in shape if is_symbolic(size)]
        self._sizes = list(dict.fromkeys([*sizes, *extents, *segment.splitter.symbolic_efforts]))
        self._evaluate = symbolic_shapes.shape_env.evaluator(self._sizes)

        self._buffers = interface.buffers
        self._readable = [
            device.allocate_staging(buffer.size, readback=True) if buffer.mapped is None else buffer
            for buffer in (() if self._keep else self._buffers)
        ]
        segment.nbytes += sum(staging.size for staging in self._readable if staging not in self._buffers)

    def match(self, operands: Sequence[Any]) -> ResolvedSizes | None:
        """Return a call's sizes, if this plan is right for it."""
        try:
            variables = [operands[place].shape[axis] for place, axis in self._sources]
        except IndexError:
            return None
        numbers = self._evaluate(*variables)
        if numbers is None:
            return None
        sizes = dict(zip(self._sizes, numbers, strict=True))
        if self.segment.splitter.symbolic_efforts and not self.segment.splitter.allows(sizes):
            return None
        shapes = [tuple([sizes[size] if is_symbolic(size) else size for size in shape]) for shape in self._shapes]
        for operand, (device_array, dtype, place, kind) in zip(operands, self._operands, strict=True):
            if place is None:
                if _kind(operand) != kind:
                    return None
                continue
            if (
                operand.shape != shapes[place]
                or operand.dtype != dtype
                or (type(operand) is DeviceArray) != device_array
            ):
                return None
            if device_array and operand.geometry not in operand.allocation.ends and not can_copy(operand):
                return None
        if any(contents_key(on_host(operands[place])) != contents for place, contents in self._pinned.items()):
            return None
        return ResolvedSizes(shapes, sizes, max(max(a / b, b / a) for a, b in zip(variables, self._hints, strict=True)))

    def run_sized(self, operands: Sequence[Any], sized: ResolvedSizes) -> list[Any]:
        """Run a call that `match` has accepted, and return the outputs that the device computes."""
        self.runs += 1
        copies: list[Copy] = []
        # A decoder reads its encoder's keys and values in every step, and they are copied only for the first.
        held, self._held = self._held, {}
        given = {p: (operands[p].allocation.version, operands[p].start, operands[p].geometry) for p in self._copied}
        for place, buffer in self._copied.items():
            if held.get(place) != given[place]:
                copies += copies_of(operands[place], buffer, dense_strides(operands[place].shape))
        appends = self._starts is None or self._starts.all_append(operands, sized.sizes)
        bound = list(operands)
        grown: dict[int, DeviceArray] = {}
        for _, shape, cache in self._outputs:
            if cache is not None and shape is not None and cache.place not in grown:
                claimed = cache.claim(operands[cache.place], sized.shapes[shape], copies, appends=appends)
                bound[cache.place], grown[cache.place] = claimed
        if copies:
            self._device.copy(copies)
        self._held = given
        fixed = iter(self.segment.run(bound, sized.sizes))
        for present in grown.values():
            present.allocation.ends[present.geometry] = True
        wanted = [(x.dtype, sized.shapes[x.shape]) for x in self._outputs if x.shape is not None and x.cache is None]
        varying = iter(() if not wanted else self._kept(wanted) if self._keep else self._read(wanted))
        unused = dict(grown)  # Two outputs may name one cache.
        results = [
            next(fixed)
            if shape is None
            else next(varying)
            if cache is None
            else unused.pop(cache.place, None) or grown[cache.place].lazy_copy()
            for _, shape, cache in self._outputs
        ]
        for number, place in self._passed.items():
            results.insert(number, operands[place].lazy_copy())
        return results

    def _kept(self, wanted: Sequence[tuple[DType, Shape]]) -> list[DeviceArray]:
        """Copy to storage of their own size, which the caller may hold for long."""
        device_arrays = [DeviceArray.empty(self._device, dtype, shape) for dtype, shape in wanted]
        self._copy_out(wanted, [device_array.allocation.buffer for device_array in device_arrays])
        return device_arrays

    def _read(self, wanted: Sequence[tuple[DType, Shape]]) -> list[Array]:
        if self._readable != self._buffers:
            self._copy_out(wanted, self._readable, wait=True)
        arrays = [np.empty(shape, dtype) for dtype, shape in wanted]
        self._device.stats.downloads.add(sum(array.nbytes for array in arrays), len(arrays))
        return [copy_into(x, typed(buffer.mapped, x)) for x, buffer in zip(arrays, self._readable, strict=True)]

    def _copy_out(self, wanted: Sequence[tuple[DType, Shape]], targets: Sequence[Buffer], wait: bool = False) -> None:
        lengths = [math.prod(shape) * dtype.itemsize for dtype, shape in wanted]
        pairs = zip(self._buffers, targets, lengths, strict=True)
        work = self._device.copy([Copy(Span(a, 0, size), Span(b, 0, size)) for a, b, size in pairs if a is not b])
        if wait:
            work.wait()


def _kind(operand: AnyArray) -> Hashable:
    return operand.geometry if isinstance(operand, DeviceArray) else (operand.shape, operand.dtype)
