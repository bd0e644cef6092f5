"""The kernels of `QuantizedMatMul`. shaders/glsl/int8/operands.glsl describes their layout."""

import math
from dataclasses import dataclass
from typing import Literal

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, ceil_div, round_up
from vkinfer.core.symbolic import always_equal, divides, hint, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.int8.int8_tiling import (
    CHUNK,
    Int8DepthwiseConfig,
    Int8GemvConfig,
    Int8Problem,
    Int8Tiling,
    choose_config,
    depthwise_config,
)
from vkinfer.kernels.matmul.geometry import implicit_gemm_params
from vkinfer.kernels.matmul.window import is_pointwise
from vkinfer.ops.convolution import MAX_TAPS, Window
from vkinfer.ops.margins import zero_extended
from vkinfer.ops.quantized import QuantizedMatMul, QuantizedOperands

RESULTS = ("sums", "scaled", "scaled, then biased")
"""The kinds of result, in the order of the shaders' RESULT constant."""


def _load_width(x: View) -> int:
    """Return how many elements of the last axis one aligned load can read: a chunk, 4 or 1."""
    return next((width for width in (CHUNK, 4) if divides(width, x.shape[-1]) and x.has_chunks(-1, width)), 1)


@dataclass(frozen=True)
class Int8MatMul(Kernel):
    """Multiplies A [groups, batch, *space, channels] by the weights B.

    An optional third input holds A's zero point, or the range of a float A. Without it the zero point is `given_zero`.
    """

    config: Int8Tiling | Int8GemvConfig | Int8DepthwiseConfig
    """Selects the shader. In a depthwise convolution A has one group, and its channels are the convolution's groups."""
    window: Window
    columns: int
    asymmetric: bool
    """Whether B may have zero points other than zero."""
    result: str
    """One of `RESULTS`."""
    given_zero: int
    column_data: tuple[int, ...] = ()
    """Empty if B is packed. Otherwise B is [groups, columns, K] with any strides, and all columns share these words."""

    @property
    def has_epilogue(self) -> bool:
        return self.result != "sums"

    @property
    def exact_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        (a, weights, *zero), config, columns = job.inputs, self.config, self.columns
        batches, channels = a.shape[0], 1 if isinstance(config, Int8DepthwiseConfig) else a.shape[-1]
        rows, k = job.output.size // (batches * columns), math.prod(self.window.size) * channels
        encoder = Encoder(job, traits, aligned=divides(4, columns))
        encoder.read_batches(a, 1, chunks=False)
        encoder.read_batches(weights, 1 if self.column_data else 0, chunks=False)
        for view in zero:
            encoder.read(view)
        if isinstance(config, Int8DepthwiseConfig):
            width = self.window.output(a.shape[2:-1])[-1]
            across, down = ceil_div(columns, 4), ceil_div(width, config.m)
            kind, groups = "depthwise", ceil_div(rows // width * across * down, config.threads)
        else:
            across, down = ceil_div(columns, config.n), ceil_div(rows, config.m)
            kind, groups = "conv" if self.window.size else "matmul", batches * across * down
        constants = config.constants | ({} if config.variant == "plain" else {"LANES": traits.subgroup_size or 1})
        constants |= {"LEAN": traits.family.lean_code} if isinstance(config, Int8Tiling) else {}
        constants |= {"SPATIAL": max(len(self.window.size), 2) if self.window.size else 0, "PIECE": _load_width(a)}
        constants |= {"ASYMMETRIC": self.asymmetric, "OWN_SLOTS": len(job.inputs), "RESULT": RESULTS.index(self.result)}
        params: dict[str, int | Shape] = {"tiles_n": divisor(across), "tiles_m": divisor(down), "groups": groups}
        params |= {
            "batches": batches,
            "rows": rows,
            "columns": columns,
            "size_k": k,
            "chunks": ceil_div(k, CHUNK),
        }
        params |= {"a_row_pitch": a.strides[1], "a_pitch": a.strides[-1]}
        params |= {"min_max_count": zero[0].size if zero else 0, "given_zero": self.given_zero}
        if self.column_data:
            constants["B_PIECE"] = CHUNK if _load_width(weights) == CHUNK else 1
            params |= {
                "shared_column_data": self.column_data,
                "b_column_pitch": weights.strides[1],
                "b_pitch": weights.strides[2],
            }
        else:
            params["column_data_start"] = weights.size // CHUNK - batches * round_up(columns, 4)
        return encoder.launch(
            config.shader,
            name=f"int8 {kind} {hint(rows)}x{hint(columns)}x{hint(k)}",
            threads=config.threads,
            groups=groups,
            constants=constants,
            params=params | (implicit_gemm_params(a, self.window, channels) if self.window.size else {}),
            flops=2 * job.output.size * k,
            program=True,
        )


def _signed(quantized: Value) -> Value:
    """Shift uint8 values down by 128, into int8."""
    return ops.bitcast(quantized ^ 128, INT8) if quantized.dtype == UINT8 else quantized


def _column_words(zeros: Value, sums: Value, bias: Value, scale: Value) -> list[Value]:
    """Return the fields of the shaders' `ColumnData`, as uint32."""
    return [ops.bitcast(field, UINT32) for field in (ops.cast(_signed(zeros), INT32), sums, bias, scale)]


def _padded(x: Value, multiple: int) -> Value:
    """Pad the last axis with zeros, and flatten."""
    padded = zero_extended(x, x.rank - 1, round_up(x.shape[-1], multiple))
    return ops.reshape(padded, (padded.size,))


def _packed(operands: QuantizedOperands, *, depthwise: bool) -> Value:
    """Return the weights as int8/operands.glsl reads them: signed, padded to chunks, and followed by column data."""
    zeros, bias, scale = operands.per_filter
    shape = (1, scale.size) if depthwise else scale.shape
    columns = ops.reshape(_signed(operands.weights), (*shape, operands.weights.size // scale.size))
    words = _column_words(zeros, ops.reduce("add", ops.cast(columns, INT32), [2]), bias, scale)
    joined = ops.unsqueeze(_padded(ops.concat([ops.reshape(word, shape) for word in words], 0), 4), [1])
    data = ops.cast(ops.elementwise("shift_right", joined, ops.constant([0, 8, 16, 24], UINT32)), INT8)
    if depthwise:
        columns = _padded(ops.move_axis(columns, 1, 2), 4)
    return ops.concat([_padded(columns, CHUNK), ops.reshape(data, (data.size,))], 0)


def _weights(operands: QuantizedOperands, builder: Builder, *, depthwise: bool) -> tuple[View, tuple[int, ...]]:
    """Return B, and its column data if B is left unpacked.

    Packing weights that are computed at run time takes several launches. So such weights are read in place, provided
    that all columns have the same constant zero point, bias and scale.
    """
    _, _, weights, zeros, bias, scale = operands
    if depthwise or weights.is_constant or any(x.rank or not x.is_constant for x in (zeros, bias, scale)):
        return builder.view(_packed(operands, depthwise=depthwise)), ()
    words = _column_words(zeros, ops.constant(0, INT32), bias, scale)
    columns = ops.reshape(weights, (*weights.shape[:2], math.prod(weights.shape[2:])))
    return builder.view(columns), tuple(word.numpy().item() for word in words)


def _source(x: Value, window: Window, depthwise: bool, builder: Builder) -> tuple[View, Window]:
    """Lay out A for vector loads. A pointwise convolution becomes a plain matmul, with an empty window, if it can."""
    view, (groups, channels) = builder.view(x), x.shape[-2:]
    if depthwise:
        view = view.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])
    if not always_equal(view.strides[-1], 1) and divides(4, view.shape[-1]):
        view = builder.dense(view)
    view = view.transposed([x.rank - 2, *range(x.rank - 2), x.rank - 1])
    pointwise = not depthwise and is_pointwise(window)
    rows = view.reshaped((groups, x.size // (groups * channels), channels)) if pointwise else None
    return (rows, Window((), (), (), (), ())) if rows else (view, window)


@planner(QuantizedMatMul)
def plan_quantized_matmul(op: QuantizedMatMul, value: Value, builder: Builder) -> View:
    """Pack the weights, and choose among the depthwise, the GEMV and the tiled kernel."""
    operands = QuantizedOperands(*value.inputs)
    x, (groups, filters), taps = operands.x, value.shape[-2:], math.prod(op.window.size)
    depthwise = bool(op.window.size) and filters == x.shape[-1] == 1 and taps <= MAX_TAPS
    a, window = _source(x, op.window, depthwise, builder)
    b, column_data = _weights(operands, builder, depthwise=depthwise)
    inputs, given_zero = [a, b], 0
    if x.dtype != FLOAT32 and operands.x_zero.is_constant:
        given_zero = operands.x_zero.numpy().item()
    else:
        inputs.append(builder.view(operands.x_zero))

    config: Int8Tiling | Int8GemvConfig | Int8DepthwiseConfig
    traits = builder.target.traits
    if depthwise:
        config = depthwise_config(window, hint(value.size), traits)
    else:
        chunks, slow_loads = ceil_div(taps * x.shape[-1], CHUNK), x.dtype == FLOAT32 or _load_width(a) < CHUNK
        rows = value.size // (groups * filters)
        sizes = (groups, rows, filters, chunks if column_data else upper_bound(chunks))
        problem = Int8Problem._make([*[max(hint(size), 1) for size in sizes], slow_loads])
        config = choose_config(problem, traits, packed=not column_data)
    zeros = operands.weight_zeros
    asymmetric = not zeros.is_constant or bool(_signed(zeros).numpy().any())
    result = RESULTS[(op.dtype == FLOAT32) + (operands.bias.dtype == FLOAT32)]
    kernel = Int8MatMul(config, window, groups if depthwise else filters, asymmetric, result, given_zero, column_data)
    return builder.emit(kernel, inputs, builder.temporary(value.dtype, value.shape))
