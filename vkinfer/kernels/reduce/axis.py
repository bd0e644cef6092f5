"""The kernels of `Reduce`."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two, round_up
from vkinfer.core.symbolic import always_equal, divides, hint, is_symbolic, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import OPCODES, Encoder, divisor, scalar, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, TuningChoice, planner
from vkinfer.kernels.base.teams import team_size, team_variant
from vkinfer.kernels.map.elementwise import ElementwiseKernel
from vkinfer.ops.reductions import Combiner, Reduce, identity

MAX_CHUNK = 1 << 15
"""The most elements that one team reduces. This bounds rounding error, and loops, which old drivers end early."""


@dataclass(frozen=True)
class ReduceAxis(Kernel):
    """Reduces [outer, size, inner] to [outer, parts, inner], where each part covers `chunk` elements of `size`."""

    function: Combiner
    size: int
    inner: int
    chunk: int
    floats: bool
    """Whether the float shader, which has an epilogue, is used. Otherwise the shader for every dtype is."""
    matmul: TuningChoice | None = None
    """The split-K matmul whose partial sums this adds, if any. The result is then stored as that matmul's would be."""

    @property
    def choice(self) -> TuningChoice | None:
        return self.matmul

    @property
    def has_epilogue(self) -> bool:
        return self.floats

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.matmul else "never"

    @property
    def _reads_quads(self) -> bool:
        return divides(4, self.size if always_equal(self.inner, 1) else self.inner)

    def absorb(self, producer: Job, job: Job, traits: Traits) -> Job | None:
        """Apply elementwise ops while loading, as for a sum of squares or of products.

        A thread holds several quads of each of their operands, so there may be only two, or one if quads are ragged.
        An operand that is strided is left to the elementwise kernel, which can read it in tiles.
        """
        most = 2 if self._reads_quads and not traits.family.lean_code else 1
        if not self.floats or producer.kernel != ElementwiseKernel(wide=False):
            return None
        strides = [abs(hint(view.merged().strides[-1])) for view in producer.operands]
        if not 0 < len(strides) <= most or max(strides) > 1:
            return None
        source = producer.operands[0]
        prologue, (loaded,) = producer.from_registers([source])
        return replace(job, inputs=(source,)).after(replace(prologue, result=loaded))

    def launch(self, job: Job, traits: Traits) -> Launch:
        along = always_equal(self.inner, 1)
        across = ceil_div(self.inner, 4) if self.floats else self.inner
        teams = job.output.size // self.inner * across
        threads = threads_for(traits)
        if along:
            team = team_size(ceil_div(self.chunk, 4), teams, threads, traits, least=32)
        elif self.matmul:
            # Only small matmuls use many splits, so the team size ignores the number of results. Other shapes can
            # then share the pipeline.
            team = team_size(ceil_div(self.chunk, 4), 1, threads // 8, traits)
        else:
            # Eight neighbouring quads fill a cache line. With few results, larger teams matter more than that.
            adjacent_teams = min(
                next_power_of_two(upper_bound(across)), 8 if hint(teams) >= 2 * traits.compute_units else 2
            )
            team = team_size(ceil_div(self.chunk, 4), teams, threads // adjacent_teams, traits)
        encoder = Encoder(job, traits, aligned=divides(4, self.inner))
        encoder.read(job.inputs[0], aligned=self._reads_quads)
        parts = divisor(ceil_div(self.size, self.chunk))
        params: dict[str, int | tuple[int, ...]] = {
            "parts": parts,
            "teams": teams,
            "size": self.size,
            "chunk": self.chunk,
        }
        if self.floats:
            shader, constants = team_variant("reduce", traits)
            constants["ALONG"] = along
            params |= {"quads": divisor(across), "inner": self.inner}
        else:
            shader, constants = "reduce_wide", {}
            dtype = job.output.storage.dtype
            high, low = divmod(scalar(np.array(identity(self.function, dtype), dtype)).bits, 1 << 32)
            params |= {"columns": divisor(across), "identity": (low, high)}
        return encoder.launch(
            shader,
            threads=threads,
            groups=ceil_div(teams, threads // team),
            constants={**constants, "OP": OPCODES[self.function], "TEAM": team},
            params=params,
            flops=job.inputs[0].size,
            program=self.floats,
        )


@planner(Reduce)
def plan_reduce(op: Reduce, value: Value, builder: Builder) -> View:
    """Read in memory order. Reduce in stages if the axis is long, or if few results would leave the device idle."""
    source = builder.view(value.inputs[0])
    order = [axis for axis in source.memory_order if not always_equal(source.shape[axis], 1)]
    last = max(position for position, axis in enumerate(order) if axis in op.axes)
    outer_axes = [axis for axis in order[:last] if axis not in op.axes]
    reduced, inner_axes = [axis for axis in order if axis in op.axes], order[last + 1 :]
    outer, size, inner = (math.prod(source.shape[axis] for axis in axes) for axes in (outer_axes, reduced, inner_axes))
    source = source.transposed(outer_axes + reduced + inner_axes)
    floats = value.dtype in SINGLE_OR_LESS

    while chunk := _chunk(outer, size, inner, builder.target.traits):
        partials = builder.temporary(value.dtype, (outer, ceil_div(size, chunk), inner))
        source = builder.emit(ReduceAxis(op.function, size, inner, chunk, floats), [source], partials)
        size = partials.shape[1]
    kept = outer_axes + inner_axes
    output = builder.temporary(value.dtype, value.shape, [a for a in range(value.rank) if a not in kept] + kept)
    builder.emit(ReduceAxis(op.function, size, inner, size, floats), [source], output.transposed(kept))
    return output


def _chunk(outer: int, size: int, inner: int, traits: Traits) -> int | None:
    """Choose how many elements of `size` one team reduces, or return None if it can reduce them all.

    Another stage costs about as much as 32 loads per thread.
    """
    groups, typical = max(hint(outer * ceil_div(inner, 32)), 1), min(hint(size), upper_bound(size))
    per_load = 1024 if always_equal(inner, 1) else 32
    parts = min(typical // (4 * per_load), ceil_div(traits.compute_units * 4, groups)) if typical > 32 * per_load else 1
    if parts > 1:
        return min(round_up(ceil_div(typical, parts), 4), MAX_CHUNK)
    if upper_bound(size) <= MAX_CHUNK:
        return None
    return 32 * per_load if is_symbolic(size) else MAX_CHUNK
