"""How a matrix product is cut into tiles, and the estimate of time by which a cut is chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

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
    stages: int = 1
    """Tiles on their way from memory at a time. More than one needs matrix units."""

    def threads(self, units: bool, traits: Traits) -> int:
        """Return the size of a workgroup."""
        return self.teams_m * self.teams_n * self.teams_k * ((traits.subgroup_size or 1) if units else 1)

    def split_depth(self, depth: int) -> int:
        """Return how much of the depth one part covers."""
        return round_up(ceil_div(depth, self.splits), self.k)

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
    Tiling(128, 256, 32, 2, 4, 1),
    Tiling(256, 128, 32, 4, 2, 1),
    Tiling(256, 64, 32, 4, 1, 1),
    Tiling(128, 128, 64, 2, 2, 1),
    Tiling(128, 128, 32, 2, 4, 1),
    Tiling(128, 128, 32, 2, 2, 1, stages=2),
    Tiling(128, 64, 32, 2, 2, 1),
    Tiling(128, 32, 64, 4, 1, 1),
    Tiling(128, 64, 64, 4, 2, 1, stages=2),
    Tiling(64, 64, 64, 2, 2, 1, stages=2),
    Tiling(64, 64, 64, 2, 2, 2, stages=3),
    Tiling(64, 64, 128, 2, 2, 2, stages=2),
    Tiling(64, 64, 128, 2, 2, 4, stages=2),
    Tiling(64, 32, 128, 2, 1, 4, stages=2),
    Tiling(32, 64, 128, 1, 2, 4, stages=2),
    Tiling(32, 32, 128, 2, 2, 2, stages=3),
    Tiling(32, 32, 256, 2, 2, 4, stages=2),
    Tiling(32, 32, 256, 2, 1, 8, stages=3),
    Tiling(32, 16, 256, 2, 1, 4, stages=2),
    Tiling(16, 32, 256, 1, 2, 4, stages=2),
    Tiling(16, 32, 256, 1, 2, 8, stages=3),
    Tiling(16, 16, 256, 1, 1, 8, stages=2),
    Tiling(128, 128, 64, 2, 4, 1),
    Tiling(128, 128, 32, 2, 2, 1),
    Tiling(128, 64, 64, 2, 2, 1),
    Tiling(128, 64, 64, 4, 2, 1),
    Tiling(64, 128, 64, 2, 2, 1),
    Tiling(128, 32, 32, 4, 1, 1),
    Tiling(64, 64, 32, 2, 2, 1),
    Tiling(64, 64, 64, 2, 2, 1),
    Tiling(64, 64, 128, 2, 2, 2),
    Tiling(64, 32, 32, 4, 1, 1),
    Tiling(64, 32, 64, 4, 2, 1),
    Tiling(64, 32, 128, 2, 1, 4),
    Tiling(32, 64, 128, 1, 2, 4),
    Tiling(32, 32, 32, 2, 2, 1),
    Tiling(32, 32, 64, 2, 2, 1),
    Tiling(32, 32, 128, 2, 2, 2),
    Tiling(32, 32, 256, 1, 1, 8),
    Tiling(32, 32, 256, 2, 2, 4),
    Tiling(32, 16, 256, 2, 1, 4),
    Tiling(16, 32, 256, 1, 2, 4),
    Tiling(16, 16, 128, 1, 1, 4),
    Tiling(16, 16, 512, 1, 1, 8),
)
REGISTER_TILINGS = (
    Tiling(128, 128, 16, 16, 16, 1),
    Tiling(128, 128, 8, 16, 16, 1),
    Tiling(128, 128, 32, 16, 16, 1),
    Tiling(128, 64, 16, 16, 16, 1),
    Tiling(128, 64, 32, 16, 8, 1),
    Tiling(64, 64, 16, 8, 8, 1),
    Tiling(64, 64, 16, 8, 16, 1),
    Tiling(128, 32, 16, 16, 8, 1),
    Tiling(128, 64, 16, 16, 8, 1),
    Tiling(64, 128, 16, 8, 16, 1),
    Tiling(64, 64, 16, 16, 16, 1),
    Tiling(64, 64, 32, 8, 16, 2),
    Tiling(64, 32, 16, 16, 8, 1),
    Tiling(64, 32, 64, 8, 8, 4),
    Tiling(32, 64, 64, 4, 16, 4),
    Tiling(32, 32, 16, 8, 8, 1),
    Tiling(32, 32, 32, 8, 8, 2),
    Tiling(32, 32, 64, 8, 8, 4),
    Tiling(32, 32, 128, 4, 8, 8),
    Tiling(16, 32, 128, 4, 8, 8),
    Tiling(16, 16, 64, 4, 4, 8),
    Tiling(16, 16, 256, 4, 4, 16),
    Tiling(4, 16, 256, 1, 4, 32),
)
# A software driver runs a subgroup's loop on one core, and compiles large tiles slowly.
SOFTWARE_TILINGS = {True: Tiling(32, 32, 32, 2, 2, 1), False: Tiling(32, 32, 8, 8, 4, 1)}


def candidates(problem: Problem, traits: Traits) -> Iterator[Tiling]:
    """List the tilings that can run a problem, with each number of splits that may pay."""
    least = ceil_div(problem.depth, LONGEST_SPLIT)
    for tiling in UNIT_TILINGS if problem.units else REGISTER_TILINGS:
        if not tiling.fits(problem.units, traits):
            continue
        most = max(least, traits.compute_units * 4 // tiling.groups(problem))
        wanted = (least, *(splits for splits in (2, 3, 4, 6, 8, 12, 16, 32, 64) if least < splits <= most))
        for splits in sorted({_filled(tiling, splits, problem.depth) for splits in wanted}):
            yield replace(tiling, splits=splits)


def _filled(tiling: Tiling, splits: int, depth: int) -> int:
    """Return how many of `splits` parts have work, given that a part is whole tiles."""
    return ceil_div(depth, replace(tiling, splits=splits).split_depth(depth))


def estimate(problem: Problem, tiling: Tiling, traits: Traits) -> float:
    """Estimate the time in microseconds."""
    m, n, k = tiling.m, tiling.n, tiling.k
    steps = tiling.split_depth(problem.depth) // k
    queued = ceil_div(tiling.groups(problem), traits.compute_units)
    resident = max(1, min(4, 32768 // (m * n * tiling.teams_k), 1024 // tiling.threads(problem.units, traits)))
    loads = (m * (6 if problem.gathered else 1) + n) * k
    reads = (m * tiling.teams_n + n * tiling.teams_m) * k
    if problem.units:
        step = loads / 60000 + reads / 110000 + m * n * k / 4e6
    else:
        step = loads / 30000 + reads / 400000 + m * n * k / 2e5
    latency = ceil_div(queued, resident) * (1.0 + 0.4 * steps)
    work = queued * (steps * step + m * n * tiling.teams_k / 15000)
    partials = problem.batches * problem.rows * problem.columns * tiling.splits
    return latency + work + (3.0 + partials / traits.compute_units / 3000 if tiling.splits > 1 else 0)


@lru_cache(maxsize=4096)
def choose(problem: Problem, traits: Traits) -> Tiling:
    """Return the tiling that should be fastest."""
    plain = SOFTWARE_TILINGS[problem.units]
    if traits.software and plain.fits(problem.units, traits):
        return replace(plain, splits=_filled(plain, ceil_div(problem.depth, LONGEST_SPLIT // 8), problem.depth))
    return min(candidates(problem, traits), key=lambda tiling: estimate(problem, tiling, traits))
