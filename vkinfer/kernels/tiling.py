"""How a matrix product is cut into tiles, and the estimate of time by which a cut is chosen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.traits import Traits

LONGEST_SPLIT = 1 << 15
"""The most depth that one workgroup sums. It bounds a thread's loop, which old drivers cut short."""


@dataclass(frozen=True)
class Problem:
    """`batches` products of [rows, depth] and [depth, columns], on matrix units or in registers."""

    batches: int
    rows: int
    columns: int
    depth: int
    units: bool
    gathered: bool = False
    """A is loaded element by element."""
    windowed: bool = False
    """A's rows are the windows of a convolution."""
    by_depth: bool = False
    """B's elements are consecutive along its depth."""


@dataclass(frozen=True)
class Tiling:
    """A workgroup's tile, the teams that share it, and the number of parts that the depth is split into.

    A team is a subgroup on matrix units, and one thread in registers.
    """

    m: int
    n: int
    k: int
    teams_m: int
    teams_n: int
    teams_k: int
    splits: int = 1

    def threads(self, units: bool, traits: Traits) -> int:
        """Return the size of a workgroup."""
        return self.teams_m * self.teams_n * self.teams_k * ((traits.subgroup_size or 1) if units else 1)

    def split_depth(self, depth: int) -> int:
        """Return how much of the depth one part covers."""
        return round_up(ceil_div(depth, self.splits), self.k)

    def filled(self, depth: int) -> "Tiling":
        """Return the tiling without the splits that would have no work, given that a part is whole tiles."""
        splits = _filled(self, self.splits, depth)
        return self if splits == self.splits else replace(self, splits=splits)

    def groups(self, problem: Problem) -> int:
        """Return the number of workgroups."""
        return problem.batches * ceil_div(problem.rows, self.m) * ceil_div(problem.columns, self.n) * self.splits

    def round_fragments(self, traits: Traits) -> int:
        """Return how many of a subgroup's rows of fragments leave through shared memory at a time."""
        assert traits.matrix_shape is not None
        rows = self.teams_m * traits.matrix_shape[0]
        quads = rows * self.n // 4
        return max(1, min(self.m // rows, 4 * self.threads(True, traits) // (quads * self.teams_k)))

    def shared_bytes(self, units: bool, traits: Traits) -> int:
        """Return the shared memory that the shader declares, for the larger of B's two layouts."""
        if not units:
            sums = self.teams_k * self.m * self.n if self.teams_k > 1 else 0
            return 4 * max(self.m * (self.k + 4) + self.k * self.n, sums)
        assert traits.matrix_shape is not None
        operands = 2 * (self.m * (self.k + 8) + self.k * self.n + 8 * max(self.k, self.n))
        rows = self.teams_k * self.round_fragments(traits) * self.teams_m * traits.matrix_shape[0]
        return max(operands, 4 * rows * (self.n + 8))

    def fits(self, units: bool, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this tiling."""
        unit_m, unit_n, unit_k = traits.matrix_shape if units and traits.matrix_shape else (1, 4, 4)
        threads, chunk = self.threads(units, traits), 8 if units else 4
        return (
            self.m % (self.teams_m * unit_m)
            == self.n % (self.teams_n * unit_n)
            == self.k % (self.teams_k * unit_k)
            == 0
            and threads % (self.k // chunk) == threads % (self.n // chunk) == 0
            and threads <= min(traits.max_invocations, traits.max_workgroup_size[0])
            and self.shared_bytes(units, traits) <= traits.max_shared_bytes
        )


UNIT_TILINGS = (
    Tiling(256, 32, 32, 4, 1, 1),
    Tiling(128, 128, 64, 2, 4, 1),
    Tiling(128, 128, 32, 2, 2, 1),
    Tiling(128, 64, 32, 2, 2, 1),
    Tiling(128, 32, 64, 4, 1, 1),
    Tiling(128, 32, 32, 4, 1, 1),
    Tiling(128, 16, 32, 4, 1, 1),
    Tiling(64, 64, 128, 2, 2, 2),
    Tiling(64, 64, 64, 2, 2, 1),
    Tiling(64, 64, 32, 2, 2, 1),
    Tiling(64, 32, 64, 4, 2, 1),
    Tiling(32, 64, 128, 1, 2, 4),
    Tiling(32, 32, 256, 2, 2, 4),
    Tiling(32, 16, 256, 2, 1, 4),
    Tiling(16, 16, 512, 1, 1, 8),
)
REGISTER_TILINGS = (
    Tiling(128, 128, 16, 16, 16, 1),
    Tiling(128, 64, 16, 16, 8, 1),
    Tiling(128, 32, 16, 16, 8, 1),
    Tiling(64, 64, 16, 8, 16, 1),
    Tiling(32, 32, 64, 8, 8, 4),
    Tiling(32, 32, 32, 8, 8, 2),
    Tiling(32, 32, 16, 8, 8, 1),
    Tiling(16, 16, 64, 4, 4, 8),
    Tiling(4, 16, 256, 1, 4, 32),
)
# A software driver gains little from more work in each thread, and takes seconds to compile it.
SOFTWARE_TILINGS = {True: Tiling(32, 32, 8, 4, 4, 1), False: Tiling(32, 32, 8, 8, 8, 1)}


def candidates(problem: Problem, traits: Traits) -> Iterator[Tiling]:
    """List the tilings that can run a problem, with each number of splits that may pay."""
    least = ceil_div(problem.depth, LONGEST_SPLIT)
    for tiling in UNIT_TILINGS if problem.units else REGISTER_TILINGS:
        if not tiling.fits(problem.units, traits):
            continue
        most = max(least, traits.compute_units * 4 // tiling.groups(problem))
        wanted = (least, *(splits for splits in (2, 3, 4, 6, 8, 12, 16, 32, 64) if least < splits <= most))
        for splits in sorted({_filled(tiling, splits, problem.depth) for splits in wanted}):
            yield tiling if splits == 1 else replace(tiling, splits=splits)


def _filled(tiling: Tiling, splits: int, depth: int) -> int:
    """Return how many of `splits` parts have work, given that a part is whole tiles."""
    return ceil_div(depth, round_up(ceil_div(depth, splits), tiling.k))


class Costs(NamedTuple):
    """The terms of `estimate`, in microseconds or as ratios. They are fitted to timings on Hopper."""

    gathered: float
    """How much more a gathered A costs to load."""
    load: float
    read: float
    """Per element, from global and from shared memory."""
    product: float
    result: float
    start: float
    step: float
    """The latencies of a workgroup, and of each of its steps."""
    serial: float
    serial_per_128: float
    """The share of its work that a lone workgroup cannot overlap: fixed, and divided by its threads / 128."""
    second_kernel: float
    partial: float
    launch: float
    windowed: float
    short_rows: float
    """How much more A costs to load through windows, and B in rows of 16."""
    thread: float


UNIT_COSTS = Costs(
    gathered=0.756,
    load=3.02e-05,
    read=1.73e-06,
    product=1.44e-07,
    result=8.11e-05,
    start=0.0514,
    step=0.19,
    serial=0.129,
    serial_per_128=1.37,
    second_kernel=4.36,
    partial=0.000254,
    launch=3.66,
    windowed=0.574,
    short_rows=3.17,
    thread=0.00039,
)
REGISTER_COSTS = Costs(
    gathered=1.34,
    load=4.24e-05,
    read=5.15e-06,
    product=6.12e-06,
    result=0.000115,
    start=0.0111,
    step=0.249,
    serial=0.00713,
    serial_per_128=0.491,
    second_kernel=4.65,
    partial=9.32e-05,
    launch=4.7,
    windowed=1.95,
    short_rows=0.215,
    thread=5.51e-06,
)


def estimate(problem: Problem, tiling: Tiling, traits: Traits) -> float:
    """Estimate the microseconds: a blend of one workgroup's latency and a compute unit's whole work."""
    costs = UNIT_COSTS if problem.units else REGISTER_COSTS
    threads = tiling.threads(problem.units, traits)
    m, n, k = tiling.m, tiling.n, tiling.k
    steps = tiling.split_depth(problem.depth) // k
    queued = ceil_div(tiling.groups(problem), traits.compute_units)
    registers = m * n * tiling.teams_k + (
        (m + n) * k // 2 + 80 * threads if problem.units else (m + n) * k + 72 * threads
    )
    resident = max(1, min(65536 // min(registers, 255 * threads), 8))

    a_loads = m * (1 + costs.gathered * problem.gathered + costs.windowed * problem.windowed)
    b_loads = n * (1 + costs.short_rows * (n < 32 and not problem.by_depth))
    moving = k * ((a_loads + b_loads) * costs.load + (m * tiling.teams_n + n * tiling.teams_m) * costs.read)
    multiplying, ending = m * n * k * costs.product, m * n * tiling.teams_k * costs.result
    serial = costs.serial + costs.serial_per_128 * 128 / threads
    alone = costs.start + steps * (costs.step + (moving + multiplying) * serial) + ending * serial
    busy = queued * (steps * math.hypot(moving, multiplying) + ending + threads * costs.thread)
    partials = problem.batches * problem.rows * problem.columns * tiling.splits / traits.compute_units
    adding = costs.second_kernel + partials * costs.partial if tiling.splits > 1 else 0
    return costs.launch + math.hypot(ceil_div(queued, resident) * alone, busy) + adding


@lru_cache(maxsize=4096)
def choose(problem: Problem, traits: Traits) -> Tiling:
    """Return the tiling that should be fastest."""
    plain = SOFTWARE_TILINGS[problem.units]
    if traits.software and plain.fits(problem.units, traits):
        return replace(plain, splits=ceil_div(problem.depth, LONGEST_SPLIT // 8)).filled(problem.depth)
    return min(candidates(problem, traits), key=lambda tiling: estimate(problem, tiling, traits))
