"""What a tensor is while `jit` traces: a view of a variable, which holds a value and can be given another."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import INT32, DType
from vkinfer.core.graph import Value, apply, constant, placeholder
from vkinfer.core.shapes import Shape, dense_strides, inverse_order
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vkinfer.gpu import Device

ViewStep: TypeAlias = Reshape | Transpose | Slice | Broadcast


@dataclass(eq=False)
class Variable:
    """Stands for an allocation."""

    value: Value


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands for a resident. `steps` lead from the variable to the view, each with the shape that it gives."""

    trace: Trace
    variable: Variable
    shape: Shape
    strides: Shape
    offset: int = 0
    steps: tuple[tuple[ViewStep, Shape], ...] = ()

    def __post_init__(self) -> None:
        self.trace.alive.add(self)

    @property
    def dtype(self) -> DType:
        return self.variable.value.dtype

    @property
    def device(self) -> Device:
        return self.trace.device

    def read(self) -> Value:
        """Return the view's present contents."""
        return self._stages()[-1]

    def write(self, value: Value) -> None:
        """Change the viewed elements, for every view of the variable."""
        if value.size:
            for (step, _), whole in zip(self.steps[::-1], self._stages()[-2::-1], strict=True):
                value = _put_back(step, whole, value)
            self.variable.value = value

    def _stages(self) -> list[Value]:
        values = [self.variable.value]
        for step, shape in self.steps:
            values.append(apply(step, values[-1:], self.dtype, shape))
        return values


def _put_back(step: ViewStep, whole: Value, part: Value) -> Value:
    """Return `whole` with `part` in place of what `step` shows of it. A broadcast that repeats is never written."""
    if isinstance(step, Transpose):
        return ops.transpose(part, inverse_order(step.order))
    if not isinstance(step, Slice):
        return ops.reshape(part, whole.shape)
    axis, start = step.axis, step.start
    if step.step == 1:
        before, after = ops.slice_axis(whole, axis, 0, start), ops.slice_axis(whole, axis, start + step.count, None)
        return ops.concat([before, part, after], axis)
    sources = np.full(whole.shape[axis], -1, INT32)
    sources[start + step.step * np.arange(step.count)] = np.arange(step.count)
    changed = constant((sources >= 0).reshape(-1, *[1] * (whole.rank - axis - 1)))
    return ops.where(changed, ops.take(part, constant(sources), axis), whole)


@dataclass(eq=False)
class Trace:
    """One run of a jitted function. Its inputs are its arguments, and then the tensors that it reached otherwise."""

    device: Device
    inputs: list[tuple[Value, Variable]] = field(default_factory=list)
    captured: dict[int, tuple[Any, Traced]] = field(default_factory=dict)
    """Those other tensors, by their ids."""
    alive: WeakSet[Traced] = field(default_factory=WeakSet)
    """All that is still referred to. After the run, that shows whether the function has stored a tensor."""

    def holding(self, value: Value) -> Traced:
        """Return a new row-major tensor."""
        return Traced(self, Variable(value), value.shape, dense_strides(value.shape))

    def new_input(self, dtype: DType, shape: Sequence[int]) -> Traced:
        """Return a tensor whose contents arrive with each call."""
        traced = self.holding(constant(np.empty(shape, dtype)) if 0 in shape else placeholder(dtype, shape))
        self.inputs.append((traced.variable.value, traced.variable))
        return traced

    def capture(self, tensor: Any) -> Traced:
        """Return the input that stands for a tensor from outside."""
        if id(tensor) not in self.captured:
            self.captured[id(tensor)] = tensor, self.new_input(tensor.dtype, tensor.shape)
        return self.captured[id(tensor)][1]


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)
