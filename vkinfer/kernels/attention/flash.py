"""The flash attention kernel of `Attention`, and the kernel that combines its results when the keys are split."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import divides, hint, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash_tiling import (
    AttentionProblem,
    AttentionTiling,
    choose,
    fitting_tilings,
)
from vkinfer.kernels.attention.options import encode_options, extra_views, least_splits, visited_keys
from vkinfer.kernels.base.costs import hinted
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, TuningChoice, planner
from vkinfer.kernels.base.teams import team_variant
from vkinfer.kernels.matmul.coopmat import allows_half, coopmat_constants, uses_coopmat
from vkinfer.ops.attention.primitive import Attention

MASK_SLOT = 3
MANY_KEYS = 384
"""From this many keys on, a second and faster loop for the tiles that lie wholly inside is worth its code."""
MAX_PARTIALS = 1 << 24
"""The most partial results that splits may write in a call that is much larger than they were chosen for."""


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
        q, k, v, *extras = job.inputs
        tiling, batch_axes = self.tiling, len(q.shape) - 2
        (queries, head_dim), (keys, value_dim) = q.shape[-2:], v.shape[-2:]
        batches, tiles = math.prod(q.shape[:-2]), ceil_div(queries, tiling.queries)
        encoder = Encoder(job, traits)
        for slot, view in enumerate(job.inputs):
            whole_quads = slot != MASK_SLOT or self.op.grid_width % 4 == 0
            encoder.read_batches(view, batch_axes, chunks=whole_quads and view.has_chunks(-1, 4))
        if tiling.uses_matrix_units:
            shader, constants = tiling.shader, coopmat_constants(traits)
        else:
            shader, constants = team_variant(tiling.shader, traits)
            constants["THREADS_K"] = tiling.threads_k
        constants["HEAD_DIM"], constants["VALUE_DIM"] = tiling.padded(head_dim, value_dim, traits)
        constants["PADDED"] = (constants["HEAD_DIM"], constants["VALUE_DIM"]) != (head_dim, value_dim)
        names, width = ("q_pitch", "k_pitch", "v_pitch"), chunk_width(tiling.coopmat or tiling.half)
        pitches = {name: view.strides[-2] // width for name, view in zip(names, (q, k, v), strict=True)}
        options = encode_options(self.op, extras)
        for name, mask in options.masks.items():
            pitches[f"{name}_row_pitch"], pitches[f"{name}_pitch"] = mask.strides[-2:]
        constants |= {**options.constants, "SPLIT": tiling.splits > 1, "LEAN": traits.family.lean_code}
        if self.op.grid_width:
            constants["GRID_WIDTH"] = self.op.grid_width
        if tiling.coopmat_regs:
            many_keys = upper_bound(keys) >= MANY_KEYS
            constants |= {"POSITIVE_SCALE": self.op.scale > 0, "MANY_KEYS": many_keys}
            constants["BUFFERS"] = tiling.buffers(head_dim, value_dim, traits) if many_keys else 1
            constants["SPARE_COLUMNS"] = constants["VALUE_DIM"] > value_dim
        groups = tiling.splits * batches * tiles
        divisors = {"tiles": divisor(tiles), "batches": divisor(batches)}
        sizes = {"groups": groups, "queries": queries, "keys": keys, "head_dim": head_dim, "value_dim": value_dim}
        sizes |= {"splits": tiling.splits, "keys_per_split": tiling.keys_per_split(keys)}
        return encoder.launch(
            shader,
            name=f"attention {batches}x{queries}x{keys}x{head_dim}",
            threads=tiling.threads(traits),
            groups=groups,
            constants={**constants, "TILE_Q": tiling.queries, "TILE_K": tiling.keys},
            params={**sizes, **pitches, **divisors, **options.params},
            flops=2 * batches * queries * visited_keys(self.op, keys, 1) * (head_dim + value_dim),
            program=True,
        )


@dataclass(frozen=True)
class CombineSplits(Kernel):
    """Combines the partial results of split keys, [splits, rows, value_dim + 4], into [rows, value_dim].

    The four extra floats of a row hold its highest score, the sum of its weights, whether it saw no key, and a zero.
    """

    guarded: bool
    zero_empty_rows: bool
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
        at_once = max(count for count in (1, 4, 8) if divides(count, partials.shape[0]))
        sizes = {"total": total, "splits": partials.shape[0], "split_pitch": partials.strides[0]}
        return encoder.launch(
            "attention_combine_splits",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"GUARDED": self.guarded, "ZERO_EMPTY_ROWS": self.zero_empty_rows, "AT_ONCE": at_once},
            params={**sizes, "quads": divisor(partials.shape[-1] // 4 - 1)},
            flops=2 * partials.size,
            program=True,
        )


@planner(Attention)
def plan_attention(op: Attention, value: Value, builder: Builder) -> View:
    """Read Q, K and V in place if they allow vector loads. If the keys are split, combine the splits afterwards."""
    target = builder.target
    (queries, value_dim), (keys, head_dim) = value.shape[-2:], value.inputs[1].shape[-2:]
    coopmat = uses_coopmat(value.dtype, target) and bool(fitting_tilings(head_dim, value_dim, True, target.traits))
    half = allows_half(value.dtype, target) and bool(fitting_tilings(head_dim, value_dim, False, target.traits, True))
    views = [builder.aligned(builder.view(source), chunk_width(coopmat or half)) for source in value.inputs[:3]]
    views = [view.broadcast(value.shape[:-2] + view.shape[-2:]) for view in views] + extra_views(op, value, builder)

    batches, masked = math.prod(value.shape[:-2]), bool(encode_options(op, views[3:]).masks)
    problem = AttentionProblem(
        batches, queries, keys, head_dim, value_dim, coopmat, masked, op.is_banded, op.window, half
    )
    tiling = target.tuned.get(problem) or choose(hinted(problem), target.traits)
    # Splits that were chosen for a few queries would take much memory for many, so such a call gets another plan.
    if tiling.splits > 1 and value.size > max(MAX_PARTIALS // tiling.splits, 2 * hint(value.size)):
        tiling = replace(tiling, splits=1)
    needed = least_splits(visited_keys(op, keys, tiling.queries + tiling.keys), head_dim, target.traits)
    tiling = replace(tiling, splits=max(tiling.splits, needed))
    kernel, output = FlashAttention(op, tiling, problem), builder.temporary(value.dtype, value.shape)
    if tiling.splits == 1:
        return builder.emit(kernel, views, output)
    partials = builder.temporary(FLOAT32, (tiling.splits, batches * queries, value_dim + 4))
    combine = CombineSplits(op.guarded, op.zero_empty_rows, kernel.choice)
    return builder.emit(combine, [builder.emit(kernel, views, partials)], output)
