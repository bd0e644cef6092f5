"""Plans elementwise ops, and runs those that are not fused into another kernel's epilogue."""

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
from vkinfer.core.symbolic import always_equal, divides, hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, scalar, threads_for
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import Builder, ElementwiseOp, Job, Kernel, Launch, Scalar, planner
from vkinfer.kernels.base.wide import library_variant
from vkinfer.ops.pointwise import cast
from vkinfer.ops.views import Broadcast

TILE_LINES, TILE_QUADS = 16, 4
"""The tile of a transpose. These match map/float.comp."""

_FLOAT_FUNCTIONS = frozenset(
    {"copy", "add", "subtract", "multiply", "divide", "minimum", "maximum", "negative", "absolute", "sqrt", "exp"}
    | {"tanh", "sigmoid", "erf", "equal", "less", "less_equal", "where", "quantize", "snap"}
)
_BOOL_FUNCTIONS = frozenset({"copy", "and", "or", "not", "equal", "where", "minimum", "maximum"})
_FLOAT_PROGRAM_WRITES = dtypes.SINGLE_OR_LESS | {dtypes.BOOL, dtypes.INT8, dtypes.UINT8}
_FLOAT_PROGRAM_READS = _FLOAT_PROGRAM_WRITES | {dtypes.UINT16}


def fits_float_program(op: ElementwiseOp) -> bool:
    """Tell whether a float program, and so an epilogue, supports an op. map/wide.comp runs all other ops."""
    if op.function == "cast":
        return op.dtype in _FLOAT_PROGRAM_READS and op.result in _FLOAT_PROGRAM_WRITES
    if op.dtype == dtypes.BOOL:
        return op.function in _BOOL_FUNCTIONS
    return op.dtype in dtypes.SINGLE_OR_LESS and op.function in _FLOAT_FUNCTIONS


def _transposed_lines(job: Job) -> tuple[int, int] | None:
    """Detect a transpose that is worth tiling: an operand whose stride of 1 is on an axis other than the last.

    Return the size of that axis and the number of elements in the axes after it, or None.
    """
    for view in job.operands:
        axis = next((axis for axis, stride in enumerate(view.strides) if always_equal(stride, 1)), None)
        if axis is not None and abs(hint(view.strides[-1])) > 1:
            lines, line_size = view.shape[axis], math.prod(view.shape[axis + 1 :])
            if hint(lines) >= TILE_LINES // 2 and hint(line_size) >= 4 * TILE_QUADS and divides(4, line_size):
                return lines, line_size
    return None


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """The kernel of a job that consists only of fused elementwise ops."""

    wide: bool
    """Whether it needs the shader that handles every dtype and function."""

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
            f"map_wide.{library_variant(job)}" if self.wide else "map",
            threads=threads,
            groups=ceil_div(quads, threads),
            params=params,
            program=True,
        )


def operand(value: Value, builder: Builder) -> View | Scalar:
    """Return the operand of an elementwise op. A single repeated constant or symbolic size becomes a `Scalar`."""
    if always_equal(value.size, 0):
        return Scalar(0)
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
    """Choose the memory order of a result of `shape`: that of the operand which would cost most to reorder."""
    return _order([(view, view.storage.constant is None) for view in views], len(shape))


def _order(operands: list[tuple[View, bool]], rank: int) -> Shape:
    rows = tuple(range(rank))

    def weight(operand: tuple[View, bool]) -> tuple[int, bool, bool]:
        view, computed = operand
        distinct = view.transposed(
            [axis for axis, stride in enumerate(view.strides) if not always_equal(stride, 0)]
        ).size
        return hint(distinct), computed, view.memory_order != rows

    return max(operands, key=weight)[0].memory_order if operands else rows


_Geometry: TypeAlias = tuple[Shape, Shape]
_NO_STORAGE = Storage(dtypes.BOOL, 0)
"""A placeholder for views of which only the shape and strides matter."""


@lru_cache(maxsize=1024)
def _iteration_order(shape: Shape, *operands: tuple[Shape, Shape, bool, bool]) -> tuple[Shape, tuple[_Geometry, ...]]:
    """Choose the order in which to iterate over the axes, and return it with each operand's merged shape and strides.

    An operand is its shape, its strides, whether it is computed at run time, and whether it ends an epilogue.
    The order of one that does wins, unless it is broadcast, because only then can the op join that epilogue.
    """
    views = [(View(_NO_STORAGE, own, strides).broadcast(shape), computed) for own, strides, computed, _ in operands]
    order = _order(views, len(shape))
    for (view, _), (*_, ends_epilogue) in zip(views, operands, strict=True):
        if ends_epilogue and not any(always_equal(x, 0) for x in view.merged().strides):
            order = view.memory_order
    reordered = [view.transposed(order).merged() for view, _ in views]
    return order, tuple((view.shape, view.strides) for view in reordered)


@planner(Map)
def plan_map(op: Map, value: Value, builder: Builder) -> View:
    """Iterate in the operands' memory order, so that a layout such as channels-last carries through to the result."""
    dtype = value.inputs[-1].dtype
    if not is_defined(op.function, dtype):
        raise UnsupportedError(f"{op.function} is not defined for {dtype} tensors")
    if dtype in dtypes.NARROW_FLOATS and op.function not in MOVES:
        widened = (cast(source, dtypes.FLOAT32) for source in value.inputs)
        return builder.view(cast(elementwise(op.function, *widened), value.dtype))
    given = [operand(source, builder) for source in value.inputs]
    views = [x for x in given if isinstance(x, View)]
    operands = [(x.shape, x.strides, x.storage.constant is None, builder.ends_epilogue(x)) for x in views]
    order, geometries = _iteration_order(value.shape, *operands)
    reordered = iter(geometries)
    inputs = [View(x.storage, *next(reordered), x.offset) if isinstance(x, View) else x for x in given]
    output = builder.temporary(value.dtype, value.shape, order)
    builder.emit(ElementwiseOp(op.function, dtype, value.dtype), inputs, View(output.storage, (value.size,), (1,)))
    return output
