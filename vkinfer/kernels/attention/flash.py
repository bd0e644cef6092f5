"""The kernels of `Attention`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import BOOL, FLOAT32, SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash_tiling import AttentionProblem, AttentionTiling, choose, fitting
from vkinfer.kernels.base.costs import borrowable, hinted
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice, planner
from vkinfer.kernels.matmul.tiled import coopmat_constants, uses_coopmat
from vkinfer.kernels.reduce.axis import team_variant
from vkinfer.ops.linalg import Attention

MAX_KEYS = 1 << 14
"""Bounds a thread's loops, which old drivers cut short."""


def can_read(k: Value) -> bool:
    """Tell whether keys have a length and a dtype for the kernels of attention."""
    return k.shape[-2] <= MAX_KEYS and k.dtype in SINGLE_OR_LESS


def can_attend(k: Value, v: Value, target: Target) -> bool:
    """Tell whether a kernel takes these keys and values. If none does, the formula runs as it is written."""
    return can_read(k) and any(fitting(k.shape[-1], v.shape[-1], uses_coopmat(k.dtype, target), target.traits))


def mask_names(masks: Sequence[View]) -> dict[str, View]:
    """Give the operands after V the names that the shaders' parameters have for them."""
    return {"visible" if view.storage.dtype == BOOL else "mask": view for view in masks}


@dataclass(frozen=True)
class FlashAttention(Kernel):
    """The operands of `Attention`, all with the same batch axes."""

    op: Attention
    blocking: AttentionTiling
    problem: AttentionProblem

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.blocking)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.blocking.splits == 1 else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        q, k, v, *masks = job.inputs
        blocking, batch_axes = self.blocking, len(q.shape) - 2
        (queries, head), (keys, values) = q.shape[-2:], v.shape[-2:]
        batches, tiles = math.prod(q.shape[:-2]), ceil_div(queries, blocking.queries)
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, batch_axes, chunks=view.has_chunks(-1, 4))
        if blocking.units:
            shader, constants = blocking.shader, coopmat_constants(traits)
        else:
            shader, constants = team_variant(blocking.shader, traits)
            constants["ACROSS"] = blocking.across
        constants["HEAD"], constants["VALUES"] = blocking.padded(head, values, traits)
        constants["PADDED"] = (constants["HEAD"], constants["VALUES"]) != (head, values)
        names, width = ("q_pitch", "k_pitch", "v_pitch"), chunk_width(blocking.units)
        pitches = {name: view.strides[-2] // width for name, view in zip(names, (q, k, v), strict=True)}
        named = mask_names(masks)
        for name, mask in named.items():
            pitches[f"{name}_row_pitch"], pitches[f"{name}_pitch"] = mask.strides[-2:]
        constants |= {"MASKED": "mask" in named, "SELECTS": "visible" in named}
        constants |= {"SPLIT": blocking.splits > 1, "GUARDED": self.op.guarded}
        groups = blocking.splits * batches * tiles
        divisors = {"tiles": divisor(tiles), "batches": divisor(batches)}
        sizes = {"groups": groups, "queries": queries, "keys": keys, "head": head, "values": values}
        numbers = {"scale": self.op.scale, "fill": self.op.fill}
        return encoder.launch(
            shader,
            name=f"attention {batches}x{queries}x{keys}x{head}",
            threads=blocking.threads(traits),
            groups=groups,
            constants={**constants, "TILE_Q": blocking.queries, "TILE_K": blocking.keys},
            params={**sizes, **pitches, **divisors, "split_keys": blocking.split_keys(keys), **numbers},
            flops=2 * batches * queries * keys * (head + values),
            program=True,
        )


@dataclass(frozen=True)
class CombineSplits(Kernel):
    """Makes [rows, values] of the [splits, rows, values + 4] that an attention with split keys leaves."""

    guarded: bool
    attention: TuningChoice | None = None

    @property
    def choice(self) -> TuningChoice | None:
        return self.attention

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always"]:
        return "always"

    def launch(self, job: Job, traits: Traits) -> Launch:
        (parts,) = job.inputs
        threads, total = threads_for(traits, 128), job.output.size // 4
        encoder = Encoder(job, traits)
        encoder.read_batches(parts, 0, chunks=True)
        sizes = {"total": total, "splits": parts.shape[0], "split_pitch": parts.strides[0]}
        return encoder.launch(
            "attention_combine_splits",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"GUARDED": self.guarded},
            params={**sizes, "quads": divisor(parts.shape[-1] // 4 - 1)},
            flops=2 * parts.size,
            program=True,
        )


@planner(Attention)
def plan_attention(op: Attention, value: Value, builder: Builder) -> View:
    """Read heads where their projections left them, and join the parts if the keys are split."""
    target = builder.target
    units = uses_coopmat(value.dtype, target)
    views = [builder.view(source) for source in value.inputs]
    views[:3] = [builder.aligned(view, chunk_width(units)) for view in views[:3]]
    queries, keys = value.shape[-2], views[1].shape[-2]
    shapes = [view.shape[-2:] for view in views[:3]] + [(queries, keys)] * 2
    views = [view.broadcast(value.shape[:-2] + shape) for view, shape in zip(views, shapes, strict=False)]

    batches, head, values = math.prod(value.shape[:-2]), views[0].shape[-1], value.shape[-1]
    problem = AttentionProblem(batches, queries, keys, head, values, units, masked=len(views) > 3)
    blocking = target.tuned.get(problem) or builder.choose(
        ("blocking", units, head, values),
        lambda: choose(hinted(problem), target.traits),
        lambda earlier: borrowable(earlier.splits, value.size),
    )
    kernel, output = FlashAttention(op, blocking, problem), builder.temporary(value.dtype, value.shape)
    if blocking.splits == 1:
        return builder.emit(kernel, views, output)
    parts = builder.temporary(FLOAT32, (blocking.splits, batches * queries, values + 4))
    return builder.emit(CombineSplits(op.guarded, kernel.choice), [builder.emit(kernel, views, parts)], output)
