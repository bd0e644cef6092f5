"""The flash attention kernel of `Attention`, and the kernel that combines its results when the keys are split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import BOOL, FLOAT32, SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash_tiling import AttentionProblem, AttentionTiling, choose, fitting_tilings
from vkinfer.kernels.base.costs import can_reuse_split, hinted
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, TuningChoice, planner
from vkinfer.kernels.base.teams import team_variant
from vkinfer.kernels.matmul.coopmat import coopmat_constants, uses_coopmat
from vkinfer.ops.linalg import Attention

MAX_KEYS = 1 << 14
"""Bounds a thread's loops, because old drivers end long loops early."""


def supports_keys(k: Value) -> bool:
    """Tell whether the attention kernels support this number of keys and their dtype."""
    return k.shape[-2] <= MAX_KEYS and k.dtype in SINGLE_OR_LESS


def can_attend(k: Value, v: Value, target: Target) -> bool:
    """Tell whether flash attention supports these keys and values. If not, attention runs as matmuls and a softmax."""
    coopmat = uses_coopmat(k.dtype, target)
    return supports_keys(k) and any(fitting_tilings(k.shape[-1], v.shape[-1], coopmat, target.traits))


def masks_by_name(masks: Sequence[View]) -> dict[str, View]:
    """Key the operands after V by their names in the shaders: `mask` is additive, and `visible` is boolean."""
    return {"visible" if view.storage.dtype == BOOL else "mask": view for view in masks}


@dataclass(frozen=True)
class FlashAttention(Kernel):
    """Computes attention in one pass over the keys. It reads the operands of `Attention`, with equal batch axes."""

    op: Attention
    tiling: AttentionTiling
    problem: AttentionProblem

    @property
    def choice(self) -> TuningChoice:
        return TuningChoice(self.problem, self.tiling)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.tiling.splits == 1 else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        q, k, v, *masks = job.inputs
        tiling, batch_axes = self.tiling, len(q.shape) - 2
        (queries, head_dim), (keys, value_dim) = q.shape[-2:], v.shape[-2:]
        batches, tiles = math.prod(q.shape[:-2]), ceil_div(queries, tiling.queries)
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, batch_axes, chunks=view.has_chunks(-1, 4))
        if tiling.coopmat:
            shader, constants = tiling.shader, coopmat_constants(traits)
        else:
            shader, constants = team_variant(tiling.shader, traits)
            constants["THREADS_K"] = tiling.threads_k
        constants["HEAD_DIM"], constants["VALUE_DIM"] = tiling.padded(head_dim, value_dim, traits)
        constants["PADDED"] = (constants["HEAD_DIM"], constants["VALUE_DIM"]) != (head_dim, value_dim)
        names, width = ("q_pitch", "k_pitch", "v_pitch"), chunk_width(tiling.coopmat)
        pitches = {name: view.strides[-2] // width for name, view in zip(names, (q, k, v), strict=True)}
        named = masks_by_name(masks)
        for name, mask in named.items():
            pitches[f"{name}_row_pitch"], pitches[f"{name}_pitch"] = mask.strides[-2:]
        constants |= {"MASKED": "mask" in named, "SELECTS": "visible" in named}
        constants |= {"SPLIT": tiling.splits > 1, "GUARDED": self.op.guarded}
        groups = tiling.splits * batches * tiles
        divisors = {"tiles": divisor(tiles), "batches": divisor(batches)}
        sizes = {"groups": groups, "queries": queries, "keys": keys, "head_dim": head_dim, "value_dim": value_dim}
        numbers = {"scale": self.op.scale, "fill": self.op.fill}
        return encoder.launch(
            shader,
            name=f"attention {batches}x{queries}x{keys}x{head_dim}",
            threads=tiling.threads(traits),
            groups=groups,
            constants={**constants, "TILE_Q": tiling.queries, "TILE_K": tiling.keys},
            params={**sizes, **pitches, **divisors, "keys_per_split": tiling.keys_per_split(keys), **numbers},
            flops=2 * batches * queries * keys * (head_dim + value_dim),
            program=True,
        )


@dataclass(frozen=True)
class CombineSplits(Kernel):
    """Combines the partial results of split keys, [splits, rows, value_dim + 4], into [rows, value_dim].

    The four extra floats of a row hold its highest score and the sum of its weights, and two zeros.
    """

    guarded: bool
    attention: TuningChoice | None = None
    """The choice of the attention kernel before it. Autotuning counts this kernel's time towards that choice."""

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
        (partials,) = job.inputs
        threads, total = threads_for(traits, 128), job.output.size // 4
        encoder = Encoder(job, traits)
        encoder.read_batches(partials, 0, chunks=True)
        sizes = {"total": total, "splits": partials.shape[0], "split_pitch": partials.strides[0]}
        return encoder.launch(
            "attention_combine_splits",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"GUARDED": self.guarded},
            params={**sizes, "quads": divisor(partials.shape[-1] // 4 - 1)},
            flops=2 * partials.size,
            program=True,
        )


@planner(Attention)
def plan_attention(op: Attention, value: Value, builder: Builder) -> View:
    """Read Q, K and V in place if they allow vector loads. If the keys are split, combine the splits afterwards."""
    target = builder.target
    coopmat = uses_coopmat(value.dtype, target)
    views = [builder.view(source) for source in value.inputs]
    views[:3] = [builder.aligned(view, chunk_width(coopmat)) for view in views[:3]]
    queries, keys = value.shape[-2], views[1].shape[-2]
    shapes = [view.shape[-2:] for view in views[:3]] + [(queries, keys)] * 2
    views = [view.broadcast(value.shape[:-2] + shape) for view, shape in zip(views, shapes, strict=False)]

    batches, head_dim, value_dim = math.prod(value.shape[:-2]), views[0].shape[-1], value.shape[-1]
    problem = AttentionProblem(batches, queries, keys, head_dim, value_dim, coopmat, masked=len(views) > 3)
    tiling = target.tuned.get(problem) or builder.choose(
        ("attention_tiling", coopmat, head_dim, value_dim),
        lambda: choose(hinted(problem), target.traits),
        lambda earlier: can_reuse_split(earlier.splits, value.size),
    )
    kernel, output = FlashAttention(op, tiling, problem), builder.temporary(value.dtype, value.shape)
    if tiling.splits == 1:
        return builder.emit(kernel, views, output)
    partials = builder.temporary(FLOAT32, (tiling.splits, batches * queries, value_dim + 4))
    return builder.emit(CombineSplits(op.guarded, kernel.choice), [builder.emit(kernel, views, partials)], output)
