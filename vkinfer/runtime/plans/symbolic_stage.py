"""A symbolic plan, which serves a range of sizes. A call only rewrites its parameters, with no tracing."""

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
    """How a call's operands reach a symbolic plan, and how its outputs are returned."""

    content_guards: Mapping[int, Hashable]
    """The `contents_key` that some operands must have, by operand index."""
    copied: Mapping[int, Buffer]
    """The buffers to which device arrays of symbolic shape are copied, by operand index. KV caches are not copied."""
    outputs: Sequence[Value]
    caches: Mapping[Value, GrowingKVCache]
    buffers: Sequence[Buffer]
    """The buffers of the outputs of symbolic shape, other than the KV caches."""
    keep: bool
    passed_through: Mapping[int, int]
    """The results that are unchanged operands, and are not among `outputs`: each one's index, and its operand's."""
    starts: TokenStarts | None
    """Set if a call may write new tokens over the past in its KV caches."""


class ResolvedSizes(NamedTuple):
    """The values of a plan's symbolic shapes and sizes for one call."""

    shapes: list[Shape]
    sizes: Mapping[int, int]
    distance: float
    """The greatest ratio between a variable and its value in the trace."""


class _Output(NamedTuple):
    dtype: DType
    shape: int | None
    """The index of its shape in `ResolvedSizes.shapes`, or None if its shape is not symbolic."""
    cache: GrowingKVCache | None


class SymbolicStage(Stage):
    """The stage of a symbolic plan. Such a plan has no graph breaks, so this is the only stage of its calls."""

    segment: Segment

    def __init__(
        self,
        device: Device,
        segment: Segment,
        output_sources: OutputSources,
        operands: Sequence[AnyArray],
        symbolic_shapes: SymbolicShapes,
        interface: SymbolicInterface,
        sizes: Sequence[int],
    ) -> None:
        super().__init__(segment=segment, output_sources=output_sources)
        self.runs = 0
        self.grows = bool(interface.caches)
        self._device = device
        self._content_guards, self._copied, self._keep = interface.content_guards, interface.copied, interface.keep
        self._last_copied: Mapping[int, Hashable] = {}
        """The version and layout of the array that each buffer in `_copied` holds a copy of."""
        self._passed_through, self._starts = interface.passed_through, interface.starts
        self._sources = symbolic_shapes.sources
        self._hints = [operands[index].shape[axis] for index, axis in self._sources]

        shapes: dict[Shape, int] = {}

        def shape_index(shape: Shape) -> int | None:
            return shapes.setdefault(shape, len(shapes)) if any(map(is_symbolic, shape)) else None

        self._operands = [
            (type(operand) is DeviceArray, operand.dtype, shape_index(shape), _operand_key(operand))
            for operand, shape in zip(operands, symbolic_shapes.shapes, strict=True)
        ]
        self._outputs = [_Output(x.dtype, shape_index(x.shape), interface.caches.get(x)) for x in interface.outputs]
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
        """Return a call's sizes, or None if its operands fail any of the plan's guards."""
        try:
            variables = [operands[index].shape[axis] for index, axis in self._sources]
        except IndexError:
            return None
        numbers = self._evaluate(*variables)
        if numbers is None:
            return None
        sizes = dict(zip(self._sizes, numbers, strict=True))
        if self.segment.splitter.symbolic_efforts and not self.segment.splitter.allows(sizes):
            return None
        shapes = [tuple([sizes[size] if is_symbolic(size) else size for size in shape]) for shape in self._shapes]
        for operand, (on_device, dtype, index, key) in zip(operands, self._operands, strict=True):
            if index is None:
                if _operand_key(operand) != key:
                    return None
                continue
            if operand.shape != shapes[index] or operand.dtype != dtype or (type(operand) is DeviceArray) != on_device:
                return None
            if on_device and operand.geometry not in operand.allocation.appendable and not can_copy(operand):
                return None
        if any(contents_key(on_host(operands[index])) != contents for index, contents in self._content_guards.items()):
            return None
        return ResolvedSizes(shapes, sizes, max(max(a / b, b / a) for a, b in zip(variables, self._hints, strict=True)))

    def run_resolved(self, operands: Sequence[Any], resolved: ResolvedSizes) -> list[Any]:
        """Run a call that `match` has accepted, and return the outputs that the device computes."""
        self.runs += 1
        copies: list[Copy] = []
        # An operand that has not changed since the last call is not copied again. A decoder passes its encoder's keys
        # and values in every step.
        last_copied, self._last_copied = self._last_copied, {}
        given = {p: (operands[p].allocation.version, operands[p].start, operands[p].geometry) for p in self._copied}
        for index, buffer in self._copied.items():
            if last_copied.get(index) != given[index]:
                copies += copies_of(operands[index], buffer, dense_strides(operands[index].shape))
        appends = self._starts is None or self._starts.all_append(operands, resolved.sizes)
        bound = list(operands)
        grown: dict[int, DeviceArray] = {}
        for _, shape, cache in self._outputs:
            if cache is not None and shape is not None and cache.operand not in grown:
                reserved = cache.reserve(operands[cache.operand], resolved.shapes[shape], copies, appends=appends)
                bound[cache.operand], grown[cache.operand] = reserved
        if copies:
            self._device.copy(copies)
        self._last_copied = given
        exact = iter(self.segment.run(bound, resolved.sizes))
        for present in grown.values():
            present.allocation.appendable[present.geometry] = True
        wanted = [(x.dtype, resolved.shapes[x.shape]) for x in self._outputs if x.shape is not None and x.cache is None]
        symbolic = iter(
            () if not wanted else self._copy_to_device_arrays(wanted) if self._keep else self._read_back(wanted)
        )
        unused = dict(grown)  # Two outputs may be the same KV cache.
        results = [
            next(exact)
            if shape is None
            else next(symbolic)
            if cache is None
            else unused.pop(cache.operand, None) or grown[cache.operand].lazy_copy()
            for _, shape, cache in self._outputs
        ]
        for number, index in self._passed_through.items():
            results.insert(number, operands[index].lazy_copy())
        return results

    def _copy_to_device_arrays(self, wanted: Sequence[tuple[DType, Shape]]) -> list[DeviceArray]:
        """Copy outputs out of the plan's buffers, which have the maximum size, to arrays that the caller may keep."""
        arrays = [DeviceArray.empty(self._device, dtype, shape) for dtype, shape in wanted]
        self._copy_out(wanted, [array.allocation.buffer for array in arrays])
        return arrays

    def _read_back(self, wanted: Sequence[tuple[DType, Shape]]) -> list[Array]:
        if self._readable != self._buffers:
            self._copy_out(wanted, self._readable, wait=True)
        arrays = [np.empty(shape, dtype) for dtype, shape in wanted]
        self._device.stats.downloads.add(sum(array.nbytes for array in arrays), len(arrays))
        return [copy_into(x, typed(buffer.mapped, x)) for x, buffer in zip(arrays, self._readable, strict=True)]

    def _copy_out(self, wanted: Sequence[tuple[DType, Shape]], targets: Sequence[Buffer], wait: bool = False) -> None:
        lengths = [math.prod(shape) * dtype.itemsize for dtype, shape in wanted]
        pairs = zip(self._buffers, targets, lengths, strict=True)
        submission = self._device.copy([Copy(Span(a, 0, size), Span(b, 0, size)) for a, b, size in pairs if a is not b])
        if wait:
            submission.wait()


def _operand_key(operand: AnyArray) -> Hashable:
    return operand.geometry if isinstance(operand, DeviceArray) else (operand.shape, operand.dtype)
