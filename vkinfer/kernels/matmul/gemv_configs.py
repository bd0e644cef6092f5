"""The configs that divide a GEMV among threads, and the choice among them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits

RUN = 64
"""The consecutive weights that a lane of `gemv_coopmat` loads."""
STEP_K = 4 * RUN
SET_COLUMNS = 16
"""The columns that a subgroup of `gemv_coopmat` computes."""
_WORKING_REGISTERS = 32
"""The registers of a thread that hold neither operands nor sums."""


class GemvCosts(NamedTuple):
    """The coefficients of `estimate`, in microseconds or as ratios."""

    byte: float
    instruction: float
    """The two above are a compute unit's time for each byte of weights, and for each instruction of a thread."""
    start: float
    iteration: float
    """The two above are the fixed latencies of a workgroup, and of one of its iterations."""
    serial: float
    """A workgroup's latency includes `serial / threads` times the time of its arithmetic."""
    thread: float
    """The share of throughput that each thread of a workgroup loses to its barriers."""


@dataclass(frozen=True)
class GemvProblem:
    """A matmul of [rows, K] and [K, columns]. `rows` is rounded up to a power of two, and is never symbolic."""

    rows: int
    columns: int
    size_k: int
    bits: int
    """The size of one weight in memory."""
    chunk: int
    """The most weights that one vector load can read."""
    b_k_major: bool
    """Whether B is K-major: its elements are consecutive along K, not along its columns."""
    allows_coopmat: bool = False
    """Whether B is quantised in a layout that `gemv_coopmat` can read, and may be multiplied in float16."""

    @property
    def instructions_per_weight(self) -> float:
        """The approximate number of instructions that loading, decoding and multiplying one weight takes."""
        return self.rows + (3.4 if self.bits < 16 else 1.7)


@dataclass(frozen=True)
class GemvConfig:
    """How a workgroup of `threads` threads divides its part of a GEMV.

    Each set of `threads_k` threads divides K between them, and computes `columns` columns. In each iteration a thread
    loads `loads` runs of consecutive K for those columns, by vector loads of `chunk` weights.
    """

    threads: int
    threads_k: int
    columns: int
    loads: int
    chunk: int

    def run_length(self, problem: GemvProblem) -> int:
        """Return how much of K one run covers."""
        return self.chunk if problem.b_k_major else 4

    def tile_k(self, problem: GemvProblem) -> int:
        """Return how much of K a workgroup covers in one iteration."""
        return self.threads_k * self.loads * self.run_length(problem)

    def groups(self, problem: GemvProblem) -> int:
        """Return the number of workgroups."""
        return ceil_div(problem.columns, self.threads // self.threads_k * self.columns)

    def registers(self, problem: GemvProblem) -> int:
        """Estimate the registers that a thread needs for operands and sums."""
        weights = self.loads * self.run_length(problem) * self.columns * problem.bits // 32
        scales = 2 * self.loads * self.columns if problem.bits < 16 else 0
        a_registers = 6 * ceil_div(self.tile_k(problem), 4 * self.threads)
        return weights + scales + problem.rows * (a_registers + self.columns + 4)

    def shared_bytes(self, problem: GemvProblem) -> int:
        """Return an upper bound on the shared memory that the shader declares."""
        return problem.rows * (4 * self.tile_k(problem) + 256) + 16 * self.threads

    def fits(self, problem: GemvProblem, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this config."""
        return (
            problem.rows * self.columns // 4 <= self.threads_k <= self.threads
            and (traits.subgroup_size or 1) <= self.threads <= traits.max_threads
            and self.shared_bytes(problem) <= traits.max_shared_bytes
            and self.registers(problem) <= _register_budget(self.threads, traits)
            and problem.chunk % self.chunk == 0
            and self.chunk * problem.bits >= 32
            and (problem.b_k_major or self.columns == self.chunk)
        )


@dataclass(frozen=True)
class CoopmatConfig:
    """How a workgroup of `gemv_coopmat` divides its part of a GEMV.

    Each set of `threads_k` threads divides K between its subgroups, and computes `SET_COLUMNS` columns.
    """

    threads: int
    threads_k: int

    @property
    def width(self) -> int:
        """The columns of a workgroup."""
        return self.threads // self.threads_k * SET_COLUMNS

    def turns(self, problem: GemvProblem) -> int:
        """Return the most steps that a subgroup takes."""
        return ceil_div(problem.size_k, STEP_K * self.threads_k // 32)

    def groups(self, problem: GemvProblem) -> int:
        """Return the number of workgroups."""
        return ceil_div(problem.columns, self.width)

    def registers(self, problem: GemvProblem) -> int:
        """Estimate the registers that a thread needs for operands. It holds its part of A, and of A's factors."""
        weights = SET_COLUMNS // 8 * (2 * problem.bits + 2)
        return weights + problem.rows * 8 * ceil_div(problem.size_k, 8 * self.threads)

    def fits(self, problem: GemvProblem, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this config."""
        a_bytes = ceil_div(problem.size_k, STEP_K) * 128 * (4 * problem.rows + 1)
        shared_bytes = a_bytes + self.threads * (16 + problem.rows * SET_COLUMNS // 8)
        return (
            problem.rows * self.width // 4 <= self.threads <= traits.max_threads
            and shared_bytes <= traits.max_shared_bytes
            and self.registers(problem) <= _register_budget(self.threads, traits)
        )


def _register_budget(threads: int, traits: Traits) -> int:
    return min(traits.family.gemv.max_registers, traits.family.registers.per_unit // threads - _WORKING_REGISTERS)


def _time(
    config: GemvConfig | CoopmatConfig,
    problem: GemvProblem,
    traits: Traits,
    costs: GemvCosts,
    iterations: int,
    memory: float,
    arithmetic: float,
) -> float:
    """Return a launch's time, given one workgroup's iterations and its times for memory and for arithmetic.

    Like `costs.estimate`, it is a smooth maximum of the workgroups' latency and a compute unit's throughput time.
    """
    groups_per_unit = ceil_div(config.groups(problem), traits.compute_units)
    registers = config.threads * (config.registers(problem) + _WORKING_REGISTERS)
    concurrent = max(1, min(traits.family.registers.per_unit // registers, 2048 // config.threads))
    latency = costs.start + costs.iteration * iterations + arithmetic * costs.serial / config.threads
    throughput_time = groups_per_unit * math.hypot(memory, arithmetic) * (1 + config.threads * costs.thread)
    return math.hypot(ceil_div(groups_per_unit, concurrent) * latency, throughput_time)


def coopmat_candidates(problem: GemvProblem, traits: Traits) -> Iterator[CoopmatConfig]:
    """List the configs that fit, except those with subgroups that would have no step."""
    sizes = product(traits.family.gemv.threads, (1, 2, 4, 8, 16))
    for threads, subgroups_k in sizes if problem.allows_coopmat else ():
        config = CoopmatConfig(threads, 32 * subgroups_k)
        busy = config.threads_k <= threads and subgroups_k <= ceil_div(problem.size_k, STEP_K)
        if busy and config.fits(problem, traits):
            yield config


def coopmat_estimate(config: CoopmatConfig, problem: GemvProblem, traits: Traits) -> float:
    """Estimate the time as `estimate` does. Every workgroup also prepares all of A."""
    costs = GemvCosts(**traits.family.costs["gemv_coopmat"])
    weights = config.turns(problem) * config.threads * SET_COLUMNS * STEP_K // 32
    memory = problem.size_k * (config.width * problem.bits / 8 + 4 * problem.rows) * costs.byte
    arithmetic = (weights * problem.bits * 0.75 + 10 * problem.rows * problem.size_k) * costs.instruction
    return _time(config, problem, traits, costs, config.turns(problem), memory, arithmetic)


def candidates(problem: GemvProblem, traits: Traits) -> Iterator[GemvConfig]:
    """List the configs that fit, except those that unroll too far or whose last run would lie wholly past K."""
    chunks = [problem.chunk, problem.chunk // 2, problem.chunk // 4] if problem.bits < 16 else [problem.chunk]
    limits = traits.family.gemv
    for threads, threads_n, columns, loads, chunk in product(
        limits.threads, (1, 2, 4, 8, 16), (4, 8), (1, 2, 3, 4), chunks
    ):
        config = GemvConfig(threads, threads // threads_n, columns, loads, chunk)
        useful = loads == 1 or config.tile_k(problem) * (loads - 1) < problem.size_k * loads
        short = loads * config.run_length(problem) * columns * problem.instructions_per_weight <= limits.max_unrolled
        if useful and short and config.fits(problem, traits):
            yield config


def estimate(config: GemvConfig, problem: GemvProblem, traits: Traits) -> float:
    """Estimate the time, for ranking configs."""
    costs = GemvCosts(**traits.family.costs["gemv"])
    tile_k, threads_n = config.tile_k(problem), config.threads // config.threads_k
    iterations = ceil_div(problem.size_k, tile_k)
    width = threads_n * config.columns
    contiguous_bytes = (config.threads_k * config.chunk if problem.b_k_major else width) * problem.bits / 8
    memory = problem.size_k * width * problem.bits / 8 * (1 + 32 / contiguous_bytes) * costs.byte
    reduction = config.threads * (4 + 16 * problem.rows * config.columns)
    arithmetic = (
        iterations * tile_k * (width * problem.instructions_per_weight + 7 * problem.rows) + reduction
    ) * costs.instruction
    return _time(config, problem, traits, costs, iterations, memory, arithmetic)


def options(problem: GemvProblem, traits: Traits) -> list[GemvConfig | CoopmatConfig]:
    """List the configs that can run a problem: those on matrix units first, each kind in order of estimated time."""
    coopmat = sorted(coopmat_candidates(problem, traits), key=lambda config: coopmat_estimate(config, problem, traits))
    return [*coopmat, *sorted(candidates(problem, traits), key=lambda config: estimate(config, problem, traits))]


@lru_cache(maxsize=4096)
def choose(problem: GemvProblem, traits: Traits) -> GemvConfig | CoopmatConfig | None:
    """Return the config with the lowest estimated time, or the family's fixed one, or None if none fits."""
    if traits.family.gemv.fixed:
        threads, threads_k = traits.family.gemv.fixed
        chunk = min(problem.chunk, max(8, 32 // problem.bits)) if problem.b_k_major else 4
        fixed = GemvConfig(threads, threads_k, 4, 1, chunk)
        if fixed.fits(problem, traits):
            return fixed
    return next(iter(options(problem, traits)), None)
