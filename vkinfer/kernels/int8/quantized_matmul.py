"""The kernels of `QuantizedMatMul`."""

import math
from dataclasses import dataclass
from typing import Literal

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, ceil_div, round_up
from vkinfer.core.symbolic import divides, hint, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.int8.int8_tiling import CHUNK, Int8Problem, Lines, Pixels, Tiles, choose, pixels_of
from vkinfer.kernels.matmul.window import gathering
from vkinfer.ops.convolution import MAX_TAPS, Window
from vkinfer.ops.quantized import QuantizedMatMul, QuantizedOperands

RESULTS = ("sums", "scaled", "scaled, then biased")


def _piece(x: View) -> int:
    """Return how many of the channels one load can take."""
    return next((width for width in (CHUNK, 4) if divides(width, x.shape[-1]) and x.has_chunks(-1, width)), 1)


@dataclass(frozen=True)
class Int8MatMul(Kernel):
    """Multiplies A [groups, batch, *space, channels] by packed weights. A third input replaces `given_zero`."""

    work: Tiles | Lines | Pixels
    """With `Pixels` it is a depthwise convolution, whose A has one group, with the real groups as its channels."""
    window: Window
    columns: int
    asymmetric: bool
    result: str
    given_zero: int
    note: tuple[int, ...] = ()
    """Given if B is not packed, but is [groups, columns, depth] with any strides: the words for all its columns."""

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
        (a, weights, *zero), work, columns = job.inputs, self.work, self.columns
        batches, channels = a.shape[0], 1 if isinstance(work, Pixels) else a.shape[-1]
        rows, depth = job.output.size // (batches * columns), math.prod(self.window.size) * channels
        encoder = Encoder(job, traits, aligned=divides(4, columns))
        encoder.read_batches(a, 1, chunks=False)
        encoder.read_batches(weights, 1 if self.note else 0, chunks=False)
        for view in zero:
            encoder.read(view)
        if isinstance(work, Pixels):
            width = self.window.output(a.shape[2:-1])[-1]
            across, down = ceil_div(columns, 4), ceil_div(width, work.m)
            kind, groups = "depthwise", ceil_div(rows // width * across * down, work.threads)
        else:
            across, down = ceil_div(columns, work.n), ceil_div(rows, work.m)
            kind, groups = "conv" if self.window.size else "matmul", batches * across * down
        constants = work.constants | ({} if work.variant == "plain" else {"LANES": traits.subgroup_size or 1})
        constants |= {"SPATIAL": max(len(self.window.size), 2) if self.window.size else 0, "PIECE": _piece(a)}
        constants |= {"ASYMMETRIC": self.asymmetric, "OWN_SLOTS": len(job.inputs), "RESULT": RESULTS.index(self.result)}
        params: dict[str, int | Shape] = {"tiles_n": divisor(across), "tiles_m": divisor(down), "groups": groups}
        params |= {
            "batches": batches,
            "rows": rows,
            "columns": columns,
            "depth": depth,
            "chunks": ceil_div(depth, CHUNK),
        }
        params |= {"a_row_pitch": a.strides[1], "a_pitch": a.strides[-1]}
        params |= {"extremes": zero[0].size if zero else 0, "given_zero": self.given_zero}
        if self.note:
            constants["B_PIECE"] = CHUNK if _piece(weights) == CHUNK else 1
            params |= {"note": self.note, "b_column_pitch": weights.strides[1], "b_pitch": weights.strides[2]}
        else:
            params["notes"] = weights.size // CHUNK - batches * round_up(columns, 4)
        return encoder.launch(
            work.shader,
            name=f"int8 {kind} {hint(rows)}x{hint(columns)}x{hint(depth)}",
            threads=work.threads,
            groups=groups,
            constants=constants,
            params=params | (gathering(a, self.window, channels) if self.window.size else {}),
            flops=2 * job.output.size * depth,
            program=True,
        )


def _signed(codes: Value) -> Value:
    return ops.bitcast(codes ^ 128, INT8) if codes.dtype == UINT8 else codes


def _note_words(zeros: Value, sums: Value, bias: Value, scale: Value) -> list[Value]:
    return [ops.bitcast(note, UINT32) for note in (ops.cast(_signed(zeros), INT32), sums, bias, scale)]


def _padded(x: Value, multiple: int) -> Value:
    """Pad the last axis with zeros, and flatten."""
    padded = ops.pad(x, [(0, 0)] * (x.rank - 1) + [(0, -x.shape[-1] % multiple)])
    return ops.reshape(padded, (padded.size,))


def _packed(factors: QuantizedOperands, *, depthwise: bool) -> Value:
    """Return the weights as int8/operands.glsl reads them: signed, in whole chunks, and followed by notes."""
    zeros, bias, scale = factors.notes
    shape = (1, scale.size) if depthwise else scale.shape
    lines = ops.reshape(_signed(factors.weights), (*shape, factors.weights.size // scale.size))
    words = _note_words(zeros, ops.reduce("add", ops.cast(lines, INT32), [2]), bias, scale)
    joined = ops.unsqueeze(_padded(ops.concat([ops.reshape(word, shape) for word in words], 0), 4), [1])
    notes = ops.cast(ops.elementwise("shift_right", joined, ops.constant([0, 8, 16, 24], UINT32)), INT8)
    if depthwise:
        lines = _padded(ops.move_axis(lines, 1, 2), 4)
    return ops.concat([_padded(lines, CHUNK), ops.reshape(notes, (notes.size,))], 0)


def _weights(factors: QuantizedOperands, builder: Builder, *, depthwise: bool) -> tuple[View, tuple[int, ...]]:
    """Return B, and its note if it is read where it lies. Packing what a run computes would take several launches."""
    _, _, weights, zeros, bias, scale = factors
    if depthwise or weights.is_constant or any(note.rank or not note.is_constant for note in (zeros, bias, scale)):
        return builder.view(_packed(factors, depthwise=depthwise)), ()
    words = _note_words(zeros, ops.constant(0, INT32), bias, scale)
    lines = ops.reshape(weights, (*weights.shape[:2], math.prod(weights.shape[2:])))
    return builder.view(lines), tuple(word.numpy().item() for word in words)


def _source(x: Value, window: Window, depthwise: bool, builder: Builder) -> tuple[View, Window]:
    """Lay out A for wide loads. A window that takes each pixel by itself gives way to plain rows, if strides allow."""
    view, (groups, channels) = builder.view(x), x.shape[-2:]
    if depthwise:
        view = view.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])
    if view.strides[-1] != 1 and divides(4, view.shape[-1]):
        view = builder.dense(view)
    view = view.transposed([x.rank - 2, *range(x.rank - 2), x.rank - 1])
    pointwise = not depthwise and set(window.size + window.strides) <= {1} and not any(window.before + window.after)
    rows = view.reshaped((groups, x.size // (groups * channels), channels)) if pointwise else None
    return (rows, Window((), (), (), (), ())) if rows else (view, window)


@planner(QuantizedMatMul)
def plan_quantized_matmul(op: QuantizedMatMul, value: Value, builder: Builder) -> View:
    """Pack the weights, and choose among the depthwise, the streaming and the tiled kernel."""
    factors = QuantizedOperands(*value.inputs)
    x, (groups, filters), taps = factors.x, value.shape[-2:], math.prod(op.window.size)
    depthwise = bool(op.window.size) and filters == x.shape[-1] == 1 and taps <= MAX_TAPS
    a, window = _source(x, op.window, depthwise, builder)
    b, note = _weights(factors, builder, depthwise=depthwise)
    inputs, given_zero = [a, b], 0
    if x.dtype != FLOAT32 and factors.x_zero.is_constant:
        given_zero = factors.x_zero.numpy().item()
    else:
        inputs.append(builder.view(factors.x_zero))

    work: Tiles | Lines | Pixels
    traits = builder.target.traits
    if depthwise:
        work = builder.choose(("integer pixels", window), lambda: pixels_of(window, hint(value.size), traits), bool)
    else:
        chunks, slow_loads = ceil_div(taps * x.shape[-1], CHUNK), x.dtype == FLOAT32 or _piece(a) < CHUNK
        rows = value.size // (groups * filters)
        sizes = Int8Problem(
            hint(groups), hint(rows), hint(filters), hint(chunks) if note else upper_bound(chunks), slow_loads
        )
        work = builder.choose(
            ("integer tiling", None if note else sizes.chunks),
            lambda: choose(sizes, traits, packed=not note),
            lambda earlier: isinstance(earlier, Tiles) or sizes.rows <= earlier.m,
        )
    zeros = factors.weight_zeros
    asymmetric = not zeros.is_constant or bool(_signed(zeros).numpy().any())
    result = RESULTS[(op.dtype == FLOAT32) + (factors.bias.dtype == FLOAT32)]
    kernel = Int8MatMul(work, window, groups if depthwise else filters, asymmetric, result, given_zero, note)
    return builder.emit(kernel, inputs, builder.temporary(value.dtype, value.shape))
