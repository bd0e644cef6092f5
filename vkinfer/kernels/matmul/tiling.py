"""How a matrix product is cut into tiles, and which cut is chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.symbolic import hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload, affordable, estimate
from vkinfer.kernels.base.storage import chunk_width
from vkinfer.kernels.matmul import winograd

LONGEST_SPLIT = 1 << 15
"""The most depth that one workgroup sums. It bounds a thread's loop, which old drivers cut short."""


@dataclass(frozen=True)
class MatMulProblem:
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
    streamable: bool = False
    """Both operands have whole chunks along the depth, and the device's fragments are known."""
    taps: int = 1
    """The size of a window, and so about how often each element of A is read."""
    patches: int = 0
    """The 2 x 2 patches of the output, if Winograd's transforms can make them."""
    bits: int = 0
    """Of B's codes, if it is packed."""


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
    streamed: bool = False
    """B goes straight into the matrix units' fragments, and only A through shared memory."""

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

    def covering(self, depth: int, traits: Traits) -> "Tiling":
        """Return the tiling with splits enough to bound a thread's loop. That limits a depth that varies."""
        longest = LONGEST_SPLIT // 8 if traits.software else LONGEST_SPLIT
        return (
            self
            if depth <= self.splits * longest
            else replace(self, splits=ceil_div(hint(depth), longest)).covering(depth, traits)
        )

    def groups(self, problem: MatMulProblem) -> int:
        """Return the number of workgroups."""
        return problem.batches * ceil_div(problem.rows, self.m) * ceil_div(problem.columns, self.n) * self.splits

    def shader(self, units: bool) -> str:
        """Name the shader."""
        return "matmul_coopmat_regs" if self.streamed else "matmul_coopmat" if units else "matmul_fma"

    def suits(self, problem: MatMulProblem) -> bool:
        """Tell whether its shader can read the problem's operands."""
        return problem.streamable or not self.streamed

    def work(self, problem: MatMulProblem, traits: Traits) -> Workload:
        """Count what the problem takes."""
        m, n, k, threads = self.m, self.n, self.k, self.threads(problem.units, traits)
        staged = (m + n) * k // (2 if problem.units else 1)
        return Workload(
            self.shader(problem.units),
            self.groups(problem),
            threads,
            registers=m * n * self.teams_k + staged + 80 * threads,
            steps=self.split_depth(problem.depth) // k,
            loads=(m + n) * k,
            reads=(m * self.teams_n + n * self.teams_m * (not self.streamed)) * k,
            products=m * n * k,
            results=m * n * self.teams_k,
            partials=problem.batches * problem.rows * problem.columns * self.splits if self.splits > 1 else 0,
            gathered=m * k * problem.gathered,
            windowed=m * k * problem.windowed,
            short_rows=n * k * (n < 32 and not problem.by_depth),
        )

    def round_fragments(self, traits: Traits) -> int:
        """Return how many of a subgroup's rows of fragments leave through shared memory at a time."""
        assert traits.matrix_shape is not None
        rows = self.teams_m * traits.matrix_shape[0]
        quads = rows * self.n // 4
        return max(1, min(self.m // rows, 4 * self.threads(True, traits) // (quads * self.teams_k)))

    def shared_bytes(self, units: bool, traits: Traits) -> int:
        """Return the shared memory that the shader declares, for the larger of B's two layouts."""
        if self.streamed:
            return 4 * self.m * (self.k + 8)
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
        threads, chunk = self.threads(units, traits), chunk_width(units)
        return (
            self.m % (self.teams_m * unit_m)
            == self.n % (self.teams_n * unit_n)
            == self.k % (self.teams_k * unit_k)
            == 0
            and threads % (self.k // chunk) == threads % (self.n // chunk) == 0
            and threads <= traits.max_threads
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
STREAMED_TILINGS = tuple(
    Tiling(m, n, 64, 1, n // 32, 1, streamed=True) for m, n in [(128, 256), (96, 256), (64, 256), (64, 128), (32, 128)]
)
REGISTER_TILINGS = (
    Tiling(128, 128, 16, 16, 16, 1),
    Tiling(128, 64, 16, 16, 8, 1),
    Tiling(128, 64, 16, 16, 16, 1),
    Tiling(128, 32, 16, 16, 8, 1),
    Tiling(64, 64, 32, 8, 8, 2),
    Tiling(64, 64, 16, 8, 16, 1),
    Tiling(64, 32, 32, 8, 8, 2),
    Tiling(32, 32, 64, 8, 8, 4),
    Tiling(32, 32, 32, 8, 8, 2),
    Tiling(32, 32, 16, 8, 8, 1),
    Tiling(16, 16, 64, 4, 4, 8),
    Tiling(4, 16, 256, 1, 4, 32),
)
# A software driver gains little from more work in each thread, and takes seconds to compile it.
SOFTWARE_TILINGS = {True: Tiling(32, 32, 8, 4, 4, 1), False: Tiling(32, 32, 8, 8, 8, 1)}


def candidates(problem: MatMulProblem, traits: Traits) -> Iterator[Tiling]:
    """List the tilings that can run a problem, with each number of splits that may pay."""
    least = ceil_div(problem.depth, LONGEST_SPLIT)
    results = problem.batches * problem.rows * problem.columns
    activations = results + problem.batches * problem.rows * problem.depth // problem.taps
    parts = [splits for splits in (2, 3, 4, 6, 8, 12, 16, 32, 64) if affordable(splits * results, activations)]
    for tiling in UNIT_TILINGS + STREAMED_TILINGS if problem.units else REGISTER_TILINGS:
        if not (tiling.suits(problem) and tiling.fits(problem.units, traits)):
            continue
        most = max(least, traits.compute_units * 4 // tiling.groups(problem))
        wanted = (least, *(splits for splits in parts if least < splits <= most))
        for splits in sorted({_filled(tiling, splits, problem.depth) for splits in wanted}):
            yield tiling if splits == 1 else replace(tiling, splits=splits)


def _filled(tiling: Tiling, splits: int, depth: int) -> int:
    """Return how many of `splits` parts have work, given that a part is whole tiles."""
    return ceil_div(depth, round_up(ceil_div(depth, splits), tiling.k))


def options(problem: MatMulProblem, traits: Traits) -> list[Tiling | winograd.WinogradTiling]:
    """List the ways to run a problem, from the one that should be fastest."""
    ways: list[Tiling | winograd.WinogradTiling] = [*candidates(problem, traits), *winograd.candidates(problem, traits)]
    return sorted(ways, key=lambda way: estimate(way.work(problem, traits), traits))


@lru_cache(maxsize=4096)
def choose(problem: MatMulProblem, traits: Traits) -> Tiling | winograd.WinogradTiling:
    """Return the way that should be fastest."""
    plain = SOFTWARE_TILINGS[problem.units]
    if traits.software and plain.fits(problem.units, traits):
        return plain.covering(problem.depth, traits).filled(problem.depth)
    return options(problem, traits)[0]
