"""Elementwise steps, and the kernels that run programs of them by themselves."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from vkinfer.core import dtypes
from vkinfer.core.elementwise import MOVES, Map, is_defined
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import Value, elementwise
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.core.symbolic import divides, hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, scalar, threads_for
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import Builder, ElementwiseOp, Job, Kernel, Launch, Scalar, planner
from vkinfer.kernels.base.wide import program_variant
from vkinfer.ops.pointwise import cast
from vkinfer.ops.views import Broadcast

TILE_LINES, TILE_QUADS = 16, 4

_FLOAT_FUNCTIONS = frozenset(
    {"copy", "add", "subtract", "multiply", "divide", "minimum", "maximum", "negative", "absolute", "sqrt", "exp"}
    | {"tanh", "sigmoid", "erf", "equal", "less", "less_equal", "where", "quantize", "snap"}
)
_BOOL_FUNCTIONS = frozenset({"copy", "and", "or", "not", "equal", "where", "minimum", "maximum"})
_FLOAT_PROGRAM_WRITES = dtypes.SINGLE_OR_LESS | {dtypes.BOOL, dtypes.INT8, dtypes.UINT8}
_FLOAT_PROGRAM_READS = _FLOAT_PROGRAM_WRITES | {dtypes.UINT16}


def is_float_step(step: ElementwiseOp) -> bool:
    """Tell whether a float program, and so an epilogue, can hold `step`. The wide kernel takes all others."""
    if step.function == "cast":
        return step.dtype in _FLOAT_PROGRAM_READS and step.result in _FLOAT_PROGRAM_WRITES
    if step.dtype == dtypes.BOOL:
        return step.function in _BOOL_FUNCTIONS
    return step.dtype in dtypes.SINGLE_OR_LESS and step.function in _FLOAT_FUNCTIONS


def _transposed_lines(job: Job) -> tuple[int, int] | None:
    """Find an operand that is consecutive along an outer axis. Return that axis's size, and the size inside it."""
    for view in job.operands:
        if abs(view.strides[-1]) > 1 and 1 in view.strides:
            axis = view.strides.index(1)
            lines, line_size = view.shape[axis], math.prod(view.shape[axis + 1 :])
            if hint(lines) >= TILE_LINES // 2 and hint(line_size) >= 4 * TILE_QUADS and divides(4, line_size):
                return lines, line_size
    return None


@dataclass(frozen=True)
class Program(Kernel):
    """Nothing but the job's steps."""

    wide: bool

    def launch(self, job: Job, traits: Traits) -> Launch:
        threads, total = threads_for(traits, 128), job.output.size
        params: dict[str, int | Shape] = {"total": total}
        quads = ceil_div(total, 4)
        if not self.wide and (transposed := _transposed_lines(job)):
            lines, line_size = transposed
            across, down = ceil_div(line_size, 4 * TILE_QUADS), ceil_div(lines, TILE_LINES)
            quads = total // (lines * line_size) * across * down * TILE_LINES * TILE_QUADS
            params |= {"lines": lines, "line_size": line_size}
            params |= {"tiles_across": divisor(across), "tiles_down": divisor(down)}
        return Encoder(job, traits, wide=self.wide).launch(
            f"map_wide.{program_variant(job)}" if self.wide else "map",
            threads=threads,
            groups=ceil_div(quads, threads),
            params=params,
            program=not self.wide,
        )


def operand(value: Value, builder: Builder) -> View | Scalar:
    """Return a step's operand: a scalar, which needs no buffer, if `value` repeats one constant or size."""
    single = value.inputs[0] if isinstance(value.op, Broadcast) else value
    if single.is_constant and (single.size == 1 or (single.data is not None and not any(single.data.strides))):
        element = single.numpy().flat[:1]
        return _scalar(element.dtype, element.tobytes()) if not element.dtype.hasobject else scalar(element)
    if isinstance(single.op, ShapeTensor) and single.size == 1:
        return Scalar(single.op.elements[0])
    return builder.view(value)


@lru_cache(maxsize=1024)
def _scalar(dtype: dtypes.DType, contents: bytes) -> Scalar:
    return scalar(np.frombuffer(contents, dtype))


def follow_layout(views: list[View], shape: Shape) -> Shape:
    """Choose the order in memory of a result of `shape`: that of the operand which would cost most to reorder."""
    return _order([(view, view.storage.constant is None) for view in views], len(shape))


def _order(operands: list[tuple[View, bool]], rank: int) -> Shape:
    rows = tuple(range(rank))

    def weight(operand: tuple[View, bool]) -> tuple[int, bool, bool]:
        view, computed = operand
        distinct = view.transposed([axis for axis, stride in enumerate(view.strides) if stride]).size
        return hint(distinct), computed, view.memory_order != rows

    return max(operands, key=weight)[0].memory_order if operands else rows


_Geometry: TypeAlias = tuple[Shape, Shape]
_ANYWHERE = Storage(dtypes.BOOL, 0)


@lru_cache(maxsize=1024)
def _walk(shape: Shape, *operands: tuple[Shape, Shape, bool]) -> tuple[Shape, tuple[_Geometry, ...]]:
    """Return the order in which to walk operands, given by shape, strides and being computed, and each as walked."""
    views = [(View(_ANYWHERE, own, strides).broadcast(shape), computed) for own, strides, computed in operands]
    order = _order(views, len(shape))
    walked = [view.transposed(order).merged() for view, _ in views]
    return order, tuple((view.shape, view.strides) for view in walked)


@planner(Map)
def plan_map(op: Map, value: Value, builder: Builder) -> View:
    """Walk the elements in the order in which the operands lie, so that a layout carries through."""
    dtype = value.inputs[-1].dtype
    if not is_defined(op.function, dtype):
        raise UnsupportedError(f"{op.function} is not defined for {dtype} tensors")
    if dtype in dtypes.NARROW_FLOATS and op.function not in MOVES:
        widened = (cast(source, dtypes.FLOAT32) for source in value.inputs)
        return builder.view(cast(elementwise(op.function, *widened), value.dtype))
    given = [operand(source, builder) for source in value.inputs]
    operands = [(x.shape, x.strides, x.storage.constant is None) for x in given if isinstance(x, View)]
    order, geometries = _walk(value.shape, *operands)
    walked = iter(geometries)
    inputs = [View(x.storage, *next(walked), x.offset) if isinstance(x, View) else x for x in given]
    output = builder.temporary(value.dtype, value.shape, order)
    builder.emit(ElementwiseOp(op.function, dtype, value.dtype), inputs, View(output.storage, (value.size,), (1,)))
    return output
