"""How a product with a few rows is shared among threads, and which way is chosen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits

MAX_REGISTERS = 160
"""Of one thread, for operands and sums."""
MAX_UNROLLED = 1000
"""Instructions in a step. Longer code is no slower by itself, but took twice the time among a layer's other kernels."""


@dataclass(frozen=True)
class GemvProblem:
    """A product of [rows, depth] and [depth, columns], where the rows are rounded up to a power of two."""

    rows: int
    columns: int
    depth: int
    bits: int
    """Of one weight in memory."""
    chunk: int
    """The most weights that one load can bring."""
    by_depth: bool

    @property
    def instructions(self) -> float:
        """About how many each weight takes."""
        return self.rows + (3.4 if self.bits < 16 else 1.7)


@dataclass(frozen=True)
class GemvConfig:
    """Each `team` of a workgroup's threads sums `columns` columns. A thread has `loads` runs of the depth in flight."""

    threads: int
    team: int
    columns: int
    loads: int
    chunk: int

    def run(self, problem: GemvProblem) -> int:
        """Return the depth that one run covers."""
        return self.chunk if problem.by_depth else 4

    def step(self, problem: GemvProblem) -> int:
        """Return the depth that a team covers at a time."""
        return self.team * self.loads * self.run(problem)

    def groups(self, problem: GemvProblem) -> int:
        """Return the number of workgroups."""
        return ceil_div(problem.columns, self.threads // self.team * self.columns)

    def registers(self, problem: GemvProblem) -> int:
        """Estimate the registers that a thread needs for operands and sums."""
        weights = self.loads * self.run(problem) * self.columns * problem.bits // 32
        scales = 2 * self.loads * self.columns if problem.bits < 16 else 0
        staged = 6 * ceil_div(self.step(problem), 4 * self.threads)
        return weights + scales + problem.rows * (staged + self.columns + 4)

    def shared_bytes(self, problem: GemvProblem) -> int:
        """Return at least the shared memory that the shader declares."""
        return problem.rows * (4 * self.step(problem) + 256) + 16 * self.threads

    def fits(self, problem: GemvProblem, traits: Traits) -> bool:
        """Tell whether the device and the shader can run it."""
        return (
            problem.rows * self.columns // 4 <= self.team <= self.threads
            and (traits.subgroup_size or 1) <= self.threads <= traits.max_threads
            and self.shared_bytes(problem) <= traits.max_shared_bytes
            and self.registers(problem) <= min(MAX_REGISTERS, 65536 // self.threads - 32)
            and problem.chunk % self.chunk == 0
            and self.chunk * problem.bits >= 32
            and (problem.by_depth or self.columns == self.chunk)
        )


def candidates(problem: GemvProblem, traits: Traits) -> Iterator[GemvConfig]:
    """List the sweeps that fit, and whose loads would mostly have work."""
    chunks = [problem.chunk, problem.chunk // 2, problem.chunk // 4] if problem.bits < 16 else [problem.chunk]
    for threads, teams, columns, loads, chunk in product(
        (128, 256, 512), (1, 2, 4, 8, 16), (4, 8), (1, 2, 3, 4), chunks
    ):
        sweep = GemvConfig(threads, threads // teams, columns, loads, chunk)
        useful = loads == 1 or sweep.step(problem) * (loads - 1) < problem.depth * loads
        short = loads * sweep.run(problem) * columns * problem.instructions <= MAX_UNROLLED
        if useful and short and sweep.fits(problem, traits):
            yield sweep


def estimate(sweep: GemvConfig, problem: GemvProblem, traits: Traits) -> float:
    """Rank by a blend of one workgroup's latency and a compute unit's whole work. The terms were fitted on Hopper."""
    step, teams = sweep.step(problem), sweep.threads // sweep.team
    steps, queued = ceil_div(problem.depth, step), ceil_div(sweep.groups(problem), traits.compute_units)
    device_array = max(1, min(65536 // (sweep.threads * (sweep.registers(problem) + 32)), 2048 // sweep.threads))
    width = teams * sweep.columns
    line = (sweep.team * sweep.chunk if problem.by_depth else width) * problem.bits / 8
    moving = problem.depth * width * problem.bits / 8 * (1 + 32 / line) / 60000
    summing = sweep.threads * (4 + 16 * problem.rows * sweep.columns)
    working = (steps * step * (width * problem.instructions + 7 * problem.rows) + summing) / 168000
    alone = 0.06 + 0.42 * steps + working * 160 / sweep.threads
    busy = queued * math.hypot(moving, working) * (1 + sweep.threads / 1900)
    return math.hypot(ceil_div(queued, device_array) * alone, busy)


def options(problem: GemvProblem, traits: Traits) -> list[GemvConfig]:
    """List the ways to run a problem, from the one that should be fastest."""
    return sorted(candidates(problem, traits), key=lambda sweep: estimate(sweep, problem, traits))


@lru_cache(maxsize=4096)
def choose(problem: GemvProblem, traits: Traits) -> GemvConfig:
    """Return the way that should be fastest."""
    # A software driver gains little from more work in each thread, and takes seconds to compile it.
    chunk = min(problem.chunk, max(8, 32 // problem.bits)) if problem.by_depth else 4
    plain = GemvConfig(64, 8, 4, 1, chunk)
    return plain if traits.software and plain.fits(problem, traits) else options(problem, traits)[0]
