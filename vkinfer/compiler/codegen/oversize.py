"""Keeps every task within one binding's range, however large its tensors are.

A buffer may be larger than a binding, and a launch binds only the bytes that its views span. So an elementwise step
is simply run in blocks. A kernel is planned as usual, and only if that comes out too large is its value planned
again: from compact copies of operands that are small but spread out, or else in parts, by one of `cuts`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from vkinfer.compiler.codegen.partitions import PARTITIONS, Parts
from vkinfer.compiler.codegen.sensitivity import Sensitive
from vkinfer.compiler.codegen.task_builder import KernelChoices, TaskBuilder, located
from vkinfer.core.elementwise import Map
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import Value, elementwise
from vkinfer.core.shapes import ceil_div, dense_strides, round_up
from vkinfer.core.symbolic import upper_bound
from vkinfer.core.tracing import ORIGIN
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import binding_of
from vkinfer.kernels.base.storage import PADDING, WIDEST_CHUNK, View
from vkinfer.kernels.base.task import ElementwiseOp, Kernel, Scalar, Target

_WIDEST_ELEMENT = 8


class BoundedTaskBuilder(TaskBuilder):
    """A layout none of whose tasks has a view that spans more than `max_binding_bytes`."""

    def __init__(self, target: Target, like: KernelChoices | None, sensitive: Sensitive) -> None:
        super().__init__(target, like, sensitive)
        self._surely_fits = (target.traits.max_binding_bytes - PADDING) // _WIDEST_ELEMENT

    def emit(self, work: Kernel | ElementwiseOp, inputs: Sequence[View | Scalar], output: View) -> View:
        """Add a task, or one for each block of an elementwise step that is too large."""
        if self._largest <= self._surely_fits or isinstance(work, Kernel) or not self._too_large([*inputs, output]):
            return super().emit(work, inputs, output)
        views = _on_common_axes([item for item in (*inputs, output) if isinstance(item, View)])
        for block in _blocks(views, self.target.traits):
            merged = (view.merged() for view in block)
            super().emit(work, [next(merged) if isinstance(item, View) else item for item in inputs], next(merged))
        return output

    def _place(self, value: Value) -> View:
        if value.is_constant or isinstance(value.op, Map):  # `emit` sees to these.
            return super()._place(value)
        tasks, views, copies = len(self.tasks), len(self._views), len(self._copies)
        view = super()._place(value)
        if self._largest <= self._surely_fits:
            return view
        large = [view for task in self.tasks[tasks:] for view in self._too_large([*task.inputs, task.output])]
        if not large:
            return view
        del self.tasks[tasks:]
        while len(self._views) > views:
            self._views.popitem()
        while len(self._copies) > copies:
            self._copies.popitem()
        token = ORIGIN.set(value.origin)
        try:
            smaller = self._compacted(value)
            if smaller is None:
                smaller = _in_parts(value, large, self.target.traits)
        finally:
            ORIGIN.reset(token)
        return self.view(smaller)

    def _too_large(self, items: Sequence[View | Scalar]) -> list[View]:
        small, traits = self._surely_fits, self.target.traits
        return [
            x for x in items if isinstance(x, View) and upper_bound(x.storage.size) > small and not _fits(x, traits)
        ]

    def _compacted(self, value: Value) -> Value | None:
        """Return the value as computed from copies of the operands that only their strides keep from fitting."""
        traits = self.target.traits
        inputs = tuple(
            elementwise("copy", operand)
            if not operand.is_constant
            and _nbytes(operand) <= traits.max_binding_bytes
            and not _fits(self.view(operand), traits)
            else operand
            for operand in value.inputs
        )
        return None if inputs == value.inputs else Value(value.dtype, value.shape, value.op, inputs)


def _nbytes(value: Value) -> int:
    return round_up(upper_bound(value.size) * value.dtype.itemsize, PADDING)


def _fits(view: View, traits: Traits) -> bool:
    if view.storage.nbytes <= traits.max_binding_bytes:
        return True
    _, start, stop = binding_of(view, traits)
    return stop - start <= traits.max_binding_bytes


def _room(traits: Traits) -> int:
    """Return the bytes that a view may span wherever it starts."""
    return traits.max_binding_bytes - max(traits.offset_alignment, PADDING) - PADDING


def _ranges(length: int, longest: int) -> Parts:
    """Cover an axis with ranges of at most `longest` that are about equally long, and start on whole chunks."""
    unit = WIDEST_CHUNK if longest >= WIDEST_CHUNK else 1
    count = ceil_div(length, longest // unit * unit)
    step = ceil_div(length, count * unit) * unit
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def _in_parts(value: Value, large: Sequence[View], traits: Traits) -> Value:
    """Rebuild a value by the cheapest cut that shrinks its largest tensor."""
    assert value.op is not None
    rule = PARTITIONS.get(type(value.op))
    cuts = [cut for cut in rule(value.op, value) if cut.length > 1] if rule else []
    needed = max(view.size * view.storage.dtype.itemsize for view in large)
    if not cuts:
        shapes = " and ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in value.inputs)
        problem = (
            f"{type(value.op).__name__} of {shapes} needs {needed} bytes in one buffer binding and cannot be split, "
            f"but maxStorageBufferRange is {traits.max_binding_bytes} on {traits.name}. Use a smaller input"
        )
        raise located(UnsupportedError(problem), value.origin)

    # Weights go first, and by their own size, so that plans for all input shapes cut them alike and share the parts.
    weights = [x for x in value.inputs if x.is_constant and _nbytes(x) > traits.max_binding_bytes]
    largest = max(weights or (value, *value.inputs), key=_nbytes)
    cut = next((cut for cut in cuts if largest in cut.shrinks), cuts[0])
    longest = cut.length * _room(traits) // _nbytes(largest)
    if longest >= cut.length:  # What is too large is the kernel's own scratch space, or padding.
        longest = ceil_div(cut.length, 2)
    return cut.rebuild(_ranges(cut.length, max(longest, 1)))


def _on_common_axes(views: Sequence[View]) -> list[View]:
    """Give one shape to views that were each merged from one shape in their own way."""
    runs = sorted({run for view in views for run in (view.size, *dense_strides(view.shape))}, reverse=True)
    shape = tuple(outer // inner for outer, inner in pairwise(runs))
    common = [view.reshaped(shape) for view in views]
    assert None not in common
    return [view for view in common if view is not None]


def _blocks(views: Sequence[View], traits: Traits) -> Iterator[Sequence[View]]:
    """Slice views of one shape alike until all fit, each time along the axis that reaches furthest in memory."""
    large = next((view for view in views if not _fits(view, traits)), None)
    if large is None:
        yield views
        return
    reaches = [(size - 1) * abs(stride) for size, stride in zip(large.shape, large.strides, strict=True)]
    axis = reaches.index(max(reaches))
    left = _room(traits) // large.storage.dtype.itemsize - 1 - (sum(reaches) - reaches[axis])
    for start, stop in _ranges(large.shape[axis], max(left // abs(large.strides[axis]) + 1, 1)):
        yield from _blocks([view.sliced(axis, start, stop - start) for view in views], traits)
