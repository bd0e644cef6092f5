"""The tilings of a matmul or an implicit GEMM convolution, with split-K, and the choice among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from vkinfer.core.families import Family
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.symbolic import unguarded_max
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload, estimate, partials_affordable
from vkinfer.kernels.base.storage import chunk_width
from vkinfer.kernels.matmul import direct, winograd
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.kernels.matmul.split_b import split_words

MAX_K_PER_SPLIT = 1 << 15
"""The most of K that one workgroup sums. It bounds a thread's loop, because old drivers end long loops early."""
MAX_PIECES_RATIO = 3
"""The pieces of B may take this many times the memory of a matmul's activations."""


@dataclass(frozen=True)
class Tiling:
    """A workgroup computes an `m` x `n` tile of the result, and advances by `k` along K in each iteration.

    The tile is divided among `workers_m` x `workers_n` workers. A worker is a subgroup in the cooperative matrix
    shaders, and a single thread in the others.
    """

    m: int
    n: int
    k: int
    workers_m: int
    workers_n: int
    k_slices: int
    """The copies of that grid of workers. Each sums a slice of every `k`, and they add up in shared memory."""
    splits: int = 1
    """Split-K: K is divided among this many workgroups, and a second kernel adds their partial sums."""
    coopmat_regs: bool = False
    """Whether it is for `matmul_coopmat_regs`, which loads B straight into registers and only A into shared memory."""
    half: bool = False
    """Whether it is for `matmul_half`, which multiplies in packed float16."""

    def threads(self, coopmat: bool, traits: Traits) -> int:
        """Return the size of a workgroup."""
        return self.workers_m * self.workers_n * self.k_slices * ((traits.subgroup_size or 1) if coopmat else 1)

    def k_per_split(self, size_k: int) -> int:
        """Return how much of K one split covers. It is a multiple of the tile's `k`."""
        return round_up(ceil_div(size_k, self.splits), self.k)

    def without_empty_splits(self, size_k: int) -> "Tiling":
        """Drop the splits that are left with no work once each split is rounded up to whole tiles."""
        splits = nonempty_splits(self, self.splits, size_k)
        return self if splits == self.splits else replace(self, splits=splits)

    def groups(self, problem: MatMulProblem) -> int:
        """Return the number of workgroups."""
        return problem.batches * ceil_div(problem.rows, self.m) * ceil_div(problem.columns, self.n) * self.splits

    def shader(self, coopmat: bool) -> str:
        """Name the shader."""
        if self.half:
            return "matmul_half"
        return "matmul_coopmat_regs" if self.coopmat_regs else "matmul_coopmat" if coopmat else "matmul_fma"

    def suits(self, problem: MatMulProblem) -> bool:
        """Tell whether its shader can read the problem's operands."""
        return self.half == problem.half and (problem.allows_coopmat_regs or not self.coopmat_regs)

    def workload(self, problem: MatMulProblem, traits: Traits) -> Workload:
        """Count the work that this tiling of the problem takes, for the cost model."""
        m, n, k, threads = self.m, self.n, self.k, self.threads(problem.coopmat, traits)
        prefetched = (m + n) * k // (2 if problem.coopmat or self.half else 1)
        return Workload(
            self.shader(problem.coopmat),
            self.groups(problem),
            threads,
            registers=m * n * self.k_slices * (2 if self.half else 1) + prefetched + 80 * threads,
            iterations=self.k_per_split(problem.size_k) // k,
            loads=(m + n) * k,
            reads=(m * self.workers_n + n * self.workers_m * (not self.coopmat_regs)) * k,
            multiply_adds=m * n * k,
            results=m * n * self.k_slices,
            partials=problem.batches * problem.rows * problem.columns * self.splits if self.splits > 1 else 0,
            scalar_loads=m * k * problem.scalar_a,
            window_loads=m * k * problem.implicit_gemm,
            short_row_loads=n * k * (n < 32 and not problem.b_k_major),
            tile=(m, n, k, self.workers_m, self.workers_n, self.k_slices),
        )

    def fragment_rows_per_round(self, traits: Traits) -> int:
        """Return how many rows of its fragments a subgroup writes to shared memory in each round of the epilogue."""
        assert traits.matrix_shape is not None
        rows = self.workers_m * traits.matrix_shape[0]
        quads = rows * self.n // 4
        most = max(4 * self.threads(True, traits) // (quads * self.k_slices), 1)
        return max(count for count in range(1, most + 1) if self.m // rows % count == 0)

    def shared_bytes(self, coopmat: bool, traits: Traits) -> int:
        """Return the shared memory that the shader declares, for the larger of B's two layouts."""
        if self.coopmat_regs:
            return 4 * self.m * (self.k + 8)
        if not coopmat:
            sums = self.k_slices * self.m * self.n if self.k_slices > 1 else 0
            if self.half:
                operands = 2 * (self.m * (self.k + 8) + self.k * (self.n + 2))
                return max(operands, 4 * sums) + round_up(4 * self.workers_m, 16)
            return 4 * max(self.m * (self.k + 4) + self.k * self.n, sums)
        assert traits.matrix_shape is not None
        operands = 2 * (self.m * (self.k + 8) + self.k * self.n + 8 * max(self.k, self.n))
        rows = self.k_slices * self.fragment_rows_per_round(traits) * self.workers_m * traits.matrix_shape[0]
        return max(operands, 4 * rows * (self.n + 8))

    def fits(self, coopmat: bool, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this tiling."""
        threads, chunk = self.threads(coopmat, traits), chunk_width(coopmat or self.half)
        fragment_m, fragment_n, fragment_k = traits.matrix_shape if coopmat and traits.matrix_shape else (1, 4, chunk)
        return (
            self.m % (self.workers_m * fragment_m)
            == self.n % (self.workers_n * fragment_n)
            == self.k % (self.k_slices * fragment_k)
            == 0
            and threads % (self.k // chunk) == threads % (self.n // chunk) == 0
            and threads <= traits.max_threads
            and self.shared_bytes(coopmat, traits) <= traits.max_shared_bytes
        )


@dataclass(frozen=True)
class Bf16x6Tiling(Tiling):
    """A tiling for `matmul_bf16x6`, which computes a float32 problem on cooperative matrices. Workers are subgroups."""

    def threads(self, coopmat: bool, traits: Traits) -> int:
        return super().threads(True, traits)

    def shader(self, coopmat: bool) -> str:
        return "matmul_bf16x6"

    def suits(self, problem: MatMulProblem) -> bool:
        return problem.allows_bf16x6

    def workload(self, problem: MatMulProblem, traits: Traits) -> Workload:
        plain = super().workload(problem, traits)
        return plain._replace(registers=plain.registers + 16 * plain.threads, reads=self.m * self.workers_n * self.k)

    def shared_bytes(self, coopmat: bool, traits: Traits) -> int:
        return max(2 * self.m * (6 * self.k + 16), 4 * (self.k_slices - 1) * self.m * self.n)

    def fits(self, coopmat: bool, traits: Traits) -> bool:
        return traits.bfloat16_matrices and traits.known_fragments and super().fits(True, traits)


@dataclass(frozen=True)
class F16x3Tiling(Bf16x6Tiling):
    """A tiling for `matmul_f16x3`. The cost model counts the kernel that splits B as if it added partial sums."""

    def shader(self, coopmat: bool) -> str:
        return "matmul_f16x3"

    def suits(self, problem: MatMulProblem) -> bool:
        affordable = split_words(problem) <= MAX_PIECES_RATIO * problem.activations
        return super().suits(problem) and problem.batches == 1 and affordable

    def workload(self, problem: MatMulProblem, traits: Traits) -> Workload:
        plain = super().workload(problem, traits)
        return plain._replace(partials=plain.partials + 2 * split_words(problem))

    def shared_bytes(self, coopmat: bool, traits: Traits) -> int:
        return super().shared_bytes(coopmat, traits) + 8 * (self.workers_n + 2)


@dataclass(frozen=True)
class StreamTiling(Tiling):
    """A tiling for `matmul_stream`, whose subgroups keep all of K, which is at most `k`, in registers."""

    def shader(self, coopmat: bool) -> str:
        return "matmul_stream"

    def suits(self, problem: MatMulProblem) -> bool:
        return (problem.allows_coopmat_regs or problem.is_stem) and not problem.bits and problem.size_k <= self.k

    def workload(self, problem: MatMulProblem, traits: Traits) -> Workload:
        """Count the work. An iteration gives each subgroup 16 rows."""
        rows, size_k, threads = 16 * self.workers_m, round_up(problem.size_k, 32), self.threads(True, traits)
        weights = self.workers_m * self.n * size_k
        return Workload(
            self.shader(True),
            self.groups(problem),
            threads,
            registers=(weights + rows * self.workers_n * size_k) // 2 + 2 * rows * self.n + 40 * threads,
            iterations=self.m // rows,
            loads=rows * size_k,
            reads=rows * self.workers_n * size_k,
            multiply_adds=rows * self.n * size_k,
            results=self.m * self.n,
            window_loads=rows * self.workers_n * size_k * problem.implicit_gemm,
            short_row_loads=weights * rows // self.m,
            tile=(self.m, self.n, self.k, self.workers_m, self.workers_n, self.k_slices),
        )

    def fits(self, coopmat: bool, traits: Traits) -> bool:
        return traits.known_fragments and self.threads(True, traits) <= traits.max_threads


Option: TypeAlias = Tiling | winograd.WinogradTiling | direct.DirectTiling


@lru_cache(maxsize=64)
def listed_tilings(coopmat: bool, family: Family) -> tuple[Tiling, ...]:
    """Return the tilings in a family's profile."""
    if not coopmat:
        halves = (replace(_tiling(sizes), half=True) for sizes in family.matmul.half)
        pieces = (Bf16x6Tiling(**vars(_tiling(sizes))) for sizes in family.matmul.bf16x6)
        fewer_pieces = (F16x3Tiling(**vars(_tiling(sizes))) for sizes in family.matmul.f16x3)
        return (*map(_tiling, family.matmul.fma), *halves, *pieces, *fewer_pieces)
    in_registers = (replace(_tiling(sizes), coopmat_regs=True) for sizes in family.matmul.coopmat_regs)
    streaming = (StreamTiling(**vars(_tiling(sizes))) for sizes in family.matmul.stream)
    return (*map(_tiling, family.matmul.coopmat), *in_registers, *streaming)


@lru_cache(maxsize=64)
def has_half_tiling(traits: Traits) -> bool:
    """Tell whether any of the family's tilings for packed float16 fits the device."""
    return any(tiling.half and tiling.fits(False, traits) for tiling in listed_tilings(False, traits.family))


@lru_cache(maxsize=64)
def has_coopmat_tiling(traits: Traits) -> bool:
    """Tell whether the device has cooperative matrices that are small enough for a tiling that suits every problem."""
    tilings = [*map(_tiling, traits.family.matmul.coopmat), fixed_tiling(True, traits.family)]
    return bool(traits.matrix_shape) and any(tiling and tiling.fits(True, traits) for tiling in tilings)


def fixed_tiling(coopmat: bool, family: Family) -> Tiling | None:
    """Return the tiling that a family takes wherever it fits, if it has one."""
    sizes = family.matmul.fixed_coopmat if coopmat else family.matmul.fixed_fma
    return _tiling(sizes) if sizes else None


def _tiling(sizes: Sequence[int]) -> Tiling:
    m, n, k, workers_m, workers_n, k_slices = sizes
    return Tiling(m, n, k, workers_m, workers_n, k_slices)


def candidates(problem: MatMulProblem, traits: Traits) -> Iterator[Tiling | direct.DirectTiling]:
    """List the tilings that can run a problem, each with every split-K factor that may help to fill the device."""
    min_splits = ceil_div(problem.size_k, max_k_per_split(traits))
    results = problem.batches * problem.rows * problem.columns
    affordable_splits = [
        n for n in (2, 3, 4, 6, 8, 12, 16, 32, 64) if partials_affordable(n * results, problem.activations)
    ]

    def wanted(groups: int) -> list[int]:
        most = traits.compute_units * 4 // groups
        return [min_splits, *(splits for splits in affordable_splits if min_splits < splits <= most)]

    for tiling in listed_tilings(problem.coopmat, traits.family):
        if tiling.suits(problem) and tiling.fits(problem.coopmat, traits):
            for splits in sorted({nonempty_splits(tiling, n, problem.size_k) for n in wanted(tiling.groups(problem))}):
                yield tiling if splits == 1 else replace(tiling, splits=splits)
    for strips in direct.listed_tilings(traits.family):
        if strips.suits(problem) and strips.fits(traits):
            yield from dict.fromkeys(strips.with_splits(n, problem) for n in wanted(strips.groups(problem)))


def max_k_per_split(traits: Traits) -> int:
    """Return the most of K that one workgroup may sum on this device."""
    return MAX_K_PER_SPLIT // 8 if "short_loops" in traits.family.faults else MAX_K_PER_SPLIT


def least_splits(size_k: int, traits: Traits) -> int:
    """Return the fewest splits of which none exceeds the limit on a thread's loop."""
    return unguarded_max(ceil_div(size_k, max_k_per_split(traits)), 1)


def nonempty_splits(tiling: Tiling, splits: int, size_k: int) -> int:
    """Return how many of `splits` have work once each is rounded up to whole tiles."""
    return ceil_div(size_k, round_up(ceil_div(size_k, splits), tiling.k))


def options(problem: MatMulProblem, traits: Traits) -> list[Option]:
    """List the tilings that can run a problem, Winograd's included, in order of estimated time."""
    ranked: list[Option] = [*candidates(problem, traits), *winograd.candidates(problem, traits)]
    return sorted(ranked, key=lambda option: estimate(option.workload(problem, traits), traits))


@lru_cache(maxsize=4096)
def choose(problem: MatMulProblem, traits: Traits) -> Option:
    """Return the tiling with the lowest estimated time, or the family's fixed one."""
    fixed = fixed_tiling(problem.coopmat, traits.family)
    if fixed and fixed.suits(problem) and fixed.fits(problem.coopmat, traits):
        return replace(fixed, splits=least_splits(problem.size_k, traits)).without_empty_splits(problem.size_k)
    return options(problem, traits)[0]
