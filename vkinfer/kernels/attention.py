"""The kernels of `Attention`."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from vkinfer.core.dtypes import SINGLE_OR_LESS, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.traits import Traits
from vkinfer.kernels.encoding import LARGE_INPUTS, Encoder, divisor
from vkinfer.kernels.matrix import chunk_width, unit_constants, uses_units
from vkinfer.kernels.reduce import team_variant
from vkinfer.kernels.storage import View
from vkinfer.kernels.task import Builder, Choice, Job, Kernel, Launch, Target, planner
from vkinfer.ops.linalg import Attention

MOST_KEYS = 1 << 14
"""Bounds a thread's loops, which old drivers cut short."""


@dataclass(frozen=True)
class AttentionProblem:
    """`batches` attentions of [queries, head] over [keys, head] and [keys, values]."""

    batches: int
    queries: int
    keys: int
    head: int
    values: int
    units: bool
    masked: bool


@dataclass(frozen=True)
class Blocking:
    """A workgroup's queries, the keys that it takes at a time, and its size: in subgroups on matrix units."""

    units: bool
    queries: int
    keys: int
    teams: int
    across: int = 16

    def threads(self, traits: Traits) -> int:
        """Return the size of a workgroup."""
        return self.teams * ((traits.subgroup_size or 1) if self.units else self.across)

    def padded(self, head: int, values: int, traits: Traits) -> tuple[int, int]:
        """Return the widths of K and V in shared memory."""
        if not self.units or traits.matrix_shape is None:
            return head, values
        m, n, k = traits.matrix_shape
        return round_up(head, k), round_up(values, n * max(self.teams * m // self.queries, 1))

    def fits(self, head: int, values: int, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this blocking."""
        threads = self.threads(traits)
        head, values = self.padded(head, values, traits)
        if self.units and traits.matrix_shape is not None:
            m, n, k = traits.matrix_shape
            across, teams_n = threads // self.queries, self.teams * m // self.queries
            if self.queries % m or not teams_n or not 1 <= across <= (traits.subgroup_size or 1):
                return False
            if self.keys % (teams_n * n) or self.keys % k or self.keys % (8 * across):
                return False
            quads = max(self.keys * (head // 8 + 1), self.queries * (self.keys // 8 + 1)) + self.keys * (
                values // 8 + 1
            )
            quads += self.queries * (max(self.keys, values, head // 2) // 4 + 1 + n // 4)
        else:
            quads = (
                self.queries * (head // 4 + 1) + self.keys * (max(head // 4, self.teams) + 1 + values // 4) + threads
            )
        return quads * 16 <= traits.max_shared_bytes and threads <= min(
            traits.max_invocations, traits.max_workgroup_size[0]
        )


# From the most queries, which read the keys least often, to the fewest, which fill a device soonest.
UNIT_BLOCKINGS = tuple(
    Blocking(True, *sizes) for sizes in [(64, 64, 8), (64, 32, 4), (32, 64, 8), (32, 32, 4), (16, 64, 4), (16, 32, 2)]
)
REGISTER_BLOCKINGS = tuple(Blocking(False, *sizes) for sizes in [(32, 32, 8), (16, 32, 8), (16, 16, 8)])
SOFTWARE_BLOCKINGS = {True: Blocking(True, 16, 32, 8), False: Blocking(False, 16, 8, 16, 8)}


def _blockings(dtype: DType, head: int, values: int, target: Target) -> tuple[Blocking, ...]:
    return _fitting(dtype, head, values, uses_units(dtype, target), target.traits)


@lru_cache(maxsize=256)
def _fitting(dtype: DType, head: int, values: int, units: bool, traits: Traits) -> tuple[Blocking, ...]:
    width = chunk_width(units)
    if dtype in SINGLE_OR_LESS and head % width == values % width == 0 and traits.max_storage_buffers > LARGE_INPUTS:
        options = [SOFTWARE_BLOCKINGS[units]] if traits.software else UNIT_BLOCKINGS if units else REGISTER_BLOCKINGS
        return tuple(blocking for blocking in options if blocking.fits(head, values, traits))
    return ()


def candidates(problem: AttentionProblem, traits: Traits) -> list[Blocking]:
    """List the blockings that can run a problem, from the one whose workgroups just fill the device."""

    def misfit(blocking: Blocking) -> float:
        return abs(math.log(problem.batches * ceil_div(problem.queries, blocking.queries) / traits.compute_units))

    blockings = UNIT_BLOCKINGS if problem.units else REGISTER_BLOCKINGS
    return sorted((each for each in blockings if each.fits(problem.head, problem.values, traits)), key=misfit)


def can_attend(k: Value, v: Value, target: Target) -> bool:
    """Tell whether a kernel takes these keys and values. If none does, the formula runs as it is written."""
    return k.shape[-2] <= MOST_KEYS and any(_blockings(k.dtype, k.shape[-1], v.shape[-1], target))


@dataclass(frozen=True)
class Attend(Kernel):
    """Q, K, V and perhaps a mask, all with the same batch axes."""

    scale: float
    blocking: Blocking
    problem: AttentionProblem

    @property
    def choice(self) -> Choice:
        return Choice(self.problem, self.blocking)

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always"]:
        return "always"

    def launch(self, job: Job, traits: Traits) -> Launch:
        q, k, v, *masks = job.inputs
        blocking, batch_axes = self.blocking, len(q.shape) - 2
        (queries, head), (keys, values) = q.shape[-2:], v.shape[-2:]
        batches, tiles = math.prod(q.shape[:-2]), ceil_div(queries, blocking.queries)
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, batch_axes, chunks=view.has_chunks(-1, 4))
        if blocking.units:
            shader, constants = "attention_units", unit_constants(traits)
        else:
            shader, constants = team_variant("attention_registers", traits)
            constants["ACROSS"] = blocking.across
        constants["HEAD"], constants["VALUES"] = blocking.padded(head, values, traits)
        constants["PADDED"] = (constants["HEAD"], constants["VALUES"]) != (head, values)
        names, width = ("q_pitch", "k_pitch", "v_pitch"), chunk_width(blocking.units)
        pitches = {name: view.strides[-2] // width for name, view in zip(names, (q, k, v), strict=True)}
        for mask in masks:
            pitches["mask_row_pitch"], pitches["mask_pitch"] = mask.strides[-2:]
        sizes = {"groups": batches * tiles, "queries": queries, "keys": keys, "head": head, "values": values}
        return encoder.launch(
            shader,
            name=f"attention {batches}x{queries}x{keys}x{head}",
            threads=blocking.threads(traits),
            groups=batches * tiles,
            constants={**constants, "TILE_Q": blocking.queries, "TILE_K": blocking.keys, "MASKED": bool(masks)},
            params={**sizes, **pitches, "tiles": divisor(tiles), "scale": self.scale},
            flops=2 * batches * queries * keys * (head + values),
            program=True,
        )


@planner(Attention)
def plan_attention(op: Attention, value: Value, builder: Builder) -> View:
    """Read heads where their projections left them, and take the largest blocking that still fills half the device."""
    target = builder.target
    width = chunk_width(uses_units(value.dtype, target))
    views = [builder.view(source) for source in value.inputs]
    for place, view in enumerate(views[:3]):
        if not view.has_chunks(-1, width):
            views[place] = builder.temporary(value.dtype, view.shape)
            builder.copy(view, views[place])
    queries, keys = value.shape[-2], views[1].shape[-2]
    shapes = [view.shape[-2:] for view in views[:3]] + [(queries, keys)]
    views = [view.broadcast(value.shape[:-2] + shape) for view, shape in zip(views, shapes, strict=False)]

    options = list(_blockings(value.dtype, views[0].shape[-1], value.shape[-1], target))
    batches, fewest = math.prod(value.shape[:-2]), min(blocking.queries for blocking in options)
    filling = (
        blocking
        for blocking in options
        if blocking.queries == fewest or batches * (queries // blocking.queries) * 2 >= target.traits.compute_units
    )
    units, masked = options[0].units, len(views) > 3
    problem = AttentionProblem(batches, queries, keys, views[0].shape[-1], value.shape[-1], units, masked)
    tuned = target.tuned.get(problem)
    kind = ("blocking", units, problem.head, problem.values)
    blocking = tuned or builder.choose(kind, lambda: next(filling), lambda earlier: earlier in options)
    return builder.emit(Attend(op.scale, blocking, problem), views, builder.temporary(value.dtype, value.shape))
