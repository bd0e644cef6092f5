"""The kernels of `Moments`, which read a tensor once in any layout."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.symbolic import always_equal, divides, hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.partitioning import Partition, Parts, concatenated
from vkinfer.kernels.base.registry import partition_rule
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.base.teams import team_variant
from vkinfer.ops.group_norms import Moments

TEAM_ACROSS = 16
"""The threads that share a quad of channels, if channels are last. Otherwise a whole workgroup shares a channel."""
MIN_LOADS, MAX_LOADS = 8, 64
"""Each thread loads this many quads: as few as it takes to fill the device."""


@dataclass(frozen=True)
class PartialMoments(Kernel):
    """From [outer, size, inner] to [2, outer, parts, inner]: each chunk's mean, and its sum of squared deviations."""

    size: int
    inner: int
    chunk: int

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        along, threads, across = always_equal(self.inner, 1), threads_for(traits), ceil_div(self.inner, 4)
        team, teams = threads if along else TEAM_ACROSS, math.prod(job.output.shape[1:3]) * across
        shader, constants = team_variant("moments", traits)
        encoder = Encoder(job, traits, aligned=divides(4, self.inner))
        encoder.read(job.inputs[0], aligned=divides(4, self.size if along else self.inner))
        divisors = {"quads": divisor(across), "parts": divisor(job.output.shape[2])}
        sizes = {"teams": teams, "size": self.size, "inner": self.inner, "chunk": self.chunk}
        return encoder.launch(
            shader,
            threads=threads,
            groups=ceil_div(teams, threads // team),
            constants={**constants, "TEAM": team, "ALONG": along},
            params={**divisors, **sizes, "plane": math.prod(job.output.shape[1:])},
            flops=6 * job.inputs[0].size,
        )


@dataclass(frozen=True)
class MergeMoments(Kernel):
    """Merges the chunks' means and sums, each [batch, groups, parts, group_channels], into the result of `op`."""

    op: Moments
    size: int
    chunk: int

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        batch, groups, parts, width = job.inputs[0].shape
        shader, constants = team_variant("merge_moments", traits)
        encoder = Encoder(job, traits, aligned=False)
        for view in job.inputs:
            encoder.read(view, aligned=False)
        sizes = {"groups": batch * groups, "entries": parts * width, "size": self.size, "chunk": self.chunk}
        return encoder.launch(
            shader,
            threads=threads_for(traits, 128 if hint(parts * width) <= 512 else 512),
            groups=batch * groups,
            constants={**constants, "INVERTS": self.op.epsilon is not None},
            params={**sizes, "width": divisor(width), "epsilon": self.op.epsilon or 0.0},
            flops=6 * job.inputs[0].size,
        )


def has_channels_last(view: View) -> bool:
    """Tell whether [batch, channels, *space] has several channels, which are neighbours in memory."""
    return hint(view.shape[1]) > 1 and always_equal(view.strides[1], 1)


@planner(Moments)
def plan_moments(op: Moments, value: Value, builder: Builder) -> View:
    """Find the moments of chunks of each channel, in memory order, and then merge those of each group."""
    source, traits = builder.view(value.inputs[0]), builder.target.traits
    (batch, channels), size = source.shape[:2], math.prod(source.shape[2:])
    space, across = [axis for axis in source.memory_order if axis > 1], has_channels_last(source)
    loads = next_power_of_two(max(hint(source.size) // (4 * 1024 * traits.compute_units), 1))
    chunk = min(max(loads, MIN_LOADS), MAX_LOADS) * (TEAM_ACROSS if across else 4 * threads_for(traits))
    parts, width = ceil_div(size, chunk), op.group_channels
    outer, inner = (batch, channels) if across else (batch * channels, 1)
    partials = builder.temporary(FLOAT32, (2, outer, parts, inner))
    source = source.transposed([0, *space, 1] if across else [0, 1, *space])
    builder.emit(PartialMoments(size, inner, chunk), [source], partials)

    shape = (2, batch, channels // width, parts, width)
    grouped = View.dense(partials.storage, shape, (0, 1, 3, 2, 4) if across else (0, 1, 2, 4, 3))
    planes = [grouped.sliced(0, index, 1).transposed(range(1, 5)) for index in (0, 1)]
    return builder.emit(MergeMoments(op, size, chunk), planes, builder.temporary(FLOAT32, value.shape))


@partition_rule(Moments)
def partition_moments(op: Moments, value: Value) -> Iterator[Partition]:
    """Partition the batch, then each axis of space, whose parts' moments are merged, and last the groups."""
    (x,), width = value.inputs, op.group_channels

    def merged(axis: int, parts: Parts) -> Value:
        pieces = [replace(op, epsilon=None).of(ops.slice_axis(x, axis, *bounds)) for bounds in parts]
        shares = [(stop - start) / x.shape[axis] for start, stop in parts]

        def average(terms: list[Value]) -> Value:
            first, *others = (term * share for term, share in zip(terms, shares, strict=True))
            return sum(others, first)

        means, variances = zip(*(ops.split(piece, [1, 1], 0) for piece in pieces), strict=True)
        mean = average(list(means))
        variance = average([v + (m - mean) * (m - mean) for m, v in zip(means, variances, strict=True)])
        return ops.concat([mean, variance if op.epsilon is None else 1 / ops.sqrt(variance + op.epsilon)], 0)

    def of_groups(parts: Parts) -> Value:
        return ops.concat([op.of(ops.slice_axis(x, 1, start * width, stop * width)) for start, stop in parts], 2)

    yield concatenated(value, 1, [value, x], lambda start, stop: op.of(ops.slice_axis(x, 0, start, stop)))
    for axis in range(2, x.rank):
        yield Partition(x.shape[axis], [x], functools.partial(merged, axis))
    yield Partition(x.shape[1] // width, [value, x], of_groups)
