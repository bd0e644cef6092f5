"""The tilings of flash attention over queries and keys, with splits of the keys, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from vkinfer.core.families import Family
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload, estimate, partials_affordable
from vkinfer.kernels.base.encoding import LARGE_INPUTS
from vkinfer.kernels.base.storage import chunk_width

MAX_COOPMAT_REGS_WIDTH = 256
"""What fits in a subgroup's registers: the most `head_dim + value_dim`, summed over its fragments of 16 queries."""
MAX_BF16X6_WIDTH = 160
"""The same for float32, whose queries take three times the registers."""
MAX_SUBGROUP_HEAD = 64
"""The most columns of Q, and of the result, that a subgroup holds if the subgroups divide the head."""


@dataclass(frozen=True)
class AttentionProblem:
    """`batches` attentions of Q [queries, head_dim] over K [keys, head_dim] and V [keys, value_dim]."""

    batches: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    coopmat: bool
    masked: bool
    banded: bool = False
    """Whether it is causal or has a window. The cost model then takes the queries for the last tokens."""
    window: int | None = None
    half: bool = False
    """Whether it runs in packed float16 arithmetic."""

    def visited_keys(self, queries: int) -> tuple[int, int]:
        """Return the fewest and the most keys that a tile of `queries` queries visits."""
        most = self.keys if self.window is None else min(self.keys, self.window + queries)
        return min(max(self.keys - self.queries, 0) + queries, most) if self.banded else most, most


@dataclass(frozen=True)
class AttentionTiling:
    """A workgroup computes `queries` rows of the result, and takes `keys` keys in each iteration."""

    coopmat: bool
    queries: int
    keys: int
    workers: int
    """The size of a workgroup: in subgroups with cooperative matrices, and otherwise in sets of `threads_k` threads."""
    threads_k: int = 16
    """Without cooperative matrices, the threads that share the same queries and divide the keys between them."""
    splits: int = 1
    """The keys are divided among this many workgroups, and `CombineSplits` merges their results."""
    coopmat_regs: bool = False
    """Whether it is for `attention_coopmat_regs`, where each subgroup has its own queries and scores stay in registers.
    """
    half: bool = False
    """Whether it is for `attention_half`, which multiplies in packed float16."""

    @property
    def shader(self) -> str:
        """The name of the shader."""
        if self.coopmat_regs:
            return "attention_coopmat_regs"
        return "attention_coopmat" if self.coopmat else "attention_half" if self.half else "attention_fma"

    @property
    def uses_matrix_units(self) -> bool:
        """Whether it runs on cooperative matrices, be that in float16 or in pieces of float32."""
        return self.coopmat

    def keys_per_split(self, keys: int) -> int:
        """Return how many keys one split covers. It is a multiple of the tile's `keys`."""
        return round_up(ceil_div(keys, self.splits), self.keys)

    def threads(self, traits: Traits) -> int:
        """Return the size of a workgroup."""
        return self.workers * ((traits.subgroup_size or 1) if self.uses_matrix_units else self.threads_k)

    def padded(self, head_dim: int, value_dim: int, traits: Traits) -> tuple[int, int]:
        """Return the widths of K and V in shared memory, which are rounded up to whole cooperative matrices."""
        if not self.coopmat or traits.matrix_shape is None:
            return head_dim, value_dim
        m, n, k = traits.matrix_shape
        return round_up(head_dim, k), round_up(value_dim, n * max(self.workers * m // self.queries, 1))

    def _key_value_quads(self, width: int) -> int:
        """Return the shared memory, in 16 bytes, of one tile of K and V in `attention_coopmat_regs`."""
        return self.keys * (width // 8 + 2)

    def buffers(self, head_dim: int, value_dim: int, traits: Traits) -> int:
        """Return how many tiles of K and V `attention_coopmat_regs` keeps in shared memory.

        With fewer than 128 queries, more workgroups share a compute unit, and a second tile could crowd some out.
        """
        nbytes = 16 * self._key_value_quads(sum(self.padded(head_dim, value_dim, traits)))
        return 2 if self.queries >= 128 and 2 * nbytes <= traits.max_shared_bytes else 1

    def registers(self, width: int) -> int:
        """Estimate a workgroup's registers for scores, operands and results. `width` is that of K and V together."""
        return self.queries * self.keys + (self.queries + self.keys) * width * 3 // 4

    def fits(self, head_dim: int, value_dim: int, traits: Traits) -> bool:
        """Tell whether the device and the shader can run this tiling. `quads` counts shared memory in 16 bytes."""
        threads = self.threads(traits)
        head_dim, value_dim = self.padded(head_dim, value_dim, traits)
        budget = traits.family.attention.max_registers
        if budget and self.registers(head_dim + value_dim) > budget * threads:
            return False
        if self.coopmat_regs:
            width = self.queries // self.workers // 16 * (head_dim + value_dim)
            if not traits.known_fragments or width > MAX_COOPMAT_REGS_WIDTH:
                return False
            quads = max(self.queries * (head_dim // 8 + 1), self._key_value_quads(head_dim + value_dim))
        elif self.coopmat and traits.matrix_shape is not None:
            m, n, k = traits.matrix_shape
            threads_per_query, subgroups_n = threads // self.queries, self.workers * m // self.queries
            if self.queries % m or not subgroups_n or not 1 <= threads_per_query <= (traits.subgroup_size or 1):
                return False
            if self.keys % (subgroups_n * n) or self.keys % k or self.keys % (8 * threads_per_query):
                return False
            quads = max(self.keys * (head_dim // 8 + 1), self.queries * (self.keys // 8 + 1))
            quads += self.keys * (value_dim // 8 + 1)
            quads += self.queries * (max(self.keys, value_dim, head_dim // 2) // 4 + 1 + n // 4)
        else:
            chunk = chunk_width(self.half)
            quads = (
                self.queries * (head_dim // chunk + 1)
                + self.keys * (max(head_dim // chunk, self.workers) + 1 + value_dim // chunk)
                + threads
            )
        return quads * 16 <= traits.max_shared_bytes and threads <= traits.max_threads

    def workload(self, problem: AttentionProblem, traits: Traits) -> Workload:
        """Count the work that this tiling of the problem takes, for the cost model."""
        threads, width = self.threads(traits), sum(self.padded(problem.head_dim, problem.value_dim, traits))
        scores, rows = self.queries * self.keys, problem.batches * problem.queries
        kv_readers = self.queries // 16 if self.coopmat and not self.coopmat_regs else self.workers
        fewest, most = problem.visited_keys(self.queries)
        iterations = self.keys_per_split(most) // self.keys
        # From one tile of queries to the next, the keys grow in number until they reach the most.
        mean_keys = most - (most - fewest) ** 2 // (2 * problem.queries)
        return Workload(
            self.shader,
            self.splits * problem.batches * ceil_div(problem.queries, self.queries),
            threads,
            registers=self.registers(width) + 64 * threads,
            iterations=iterations,
            loads=self.keys * width,
            reads=(self.keys * kv_readers + (0 if self.coopmat else self.queries * self.threads_k)) * width,
            multiply_adds=scores * (width + _SOFTMAX_MULTIPLY_ADDS[self.coopmat]),
            results=self.queries * width,
            partials=self.splits * rows * problem.value_dim if self.splits > 1 else 0,
            scalar_loads=scores * problem.masked,
            mean_iteration_share=ceil_div(mean_keys, self.keys) / (self.splits * iterations),
            tile=(self.queries, self.keys, self.workers, *(() if self.uses_matrix_units else (self.threads_k,))),
        )


@dataclass(frozen=True)
class Bf16x6Tiling(AttentionTiling):
    """A tiling for `attention_bf16x6`, which computes in float32 on cooperative matrices. Workers are subgroups."""

    @property
    def shader(self) -> str:
        return "attention_bf16x6"

    @property
    def uses_matrix_units(self) -> bool:
        return True

    def padded(self, head_dim: int, value_dim: int, traits: Traits) -> tuple[int, int]:
        return round_up(head_dim, 16), round_up(value_dim, 16)

    def registers(self, width: int) -> int:
        return 2 * self.queries * self.keys + (5 * self.queries // 4 + self.keys) * width

    def fits(self, head_dim: int, value_dim: int, traits: Traits) -> bool:
        head_dim, value_dim = self.padded(head_dim, value_dim, traits)
        shared_bytes = max(self.queries * (2 * head_dim + 16), self.keys * (6 * (head_dim + value_dim) + 32))
        return (
            traits.bfloat16_matrices
            and traits.known_fragments
            and head_dim + value_dim <= MAX_BF16X6_WIDTH
            and shared_bytes <= traits.max_shared_bytes
            and self.threads(traits) <= traits.max_threads
        )

    def workload(self, problem: AttentionProblem, traits: Traits) -> Workload:
        plain = super().workload(problem, traits)
        return plain._replace(reads=plain.loads * self.workers)


@dataclass(frozen=True)
class WideHeadTiling(AttentionTiling):
    """A tiling for `attention_wide_heads`, whose subgroups divide the head. Without `coopmat` it is in float32."""

    @property
    def shader(self) -> str:
        return "attention_wide_heads" if self.coopmat else "attention_wide_heads_bf16x6"

    @property
    def uses_matrix_units(self) -> bool:
        return True

    def padded(self, head_dim: int, value_dim: int, traits: Traits) -> tuple[int, int]:
        chunks = self.workers * chunk_width(self.coopmat)
        return round_up(head_dim, 4 * chunks), round_up(value_dim, 8 * chunks)

    def registers(self, width: int) -> int:
        operands = (3 * self.queries + 2 * self.keys if self.coopmat else 5 * self.queries + 4 * self.keys) * width // 4
        return operands + 16 * self.queries * self.workers

    def fits(self, head_dim: int, value_dim: int, traits: Traits) -> bool:
        shared_bytes = self.queries * (self.keys * (4 * self.workers + 6) + 8)
        return (
            traits.known_fragments
            and (self.coopmat or traits.bfloat16_matrices)
            and MAX_SUBGROUP_HEAD * self.workers // 2 < max(head_dim, value_dim) <= MAX_SUBGROUP_HEAD * self.workers
            and shared_bytes <= traits.max_shared_bytes
            and self.threads(traits) <= traits.max_threads
        )

    def workload(self, problem: AttentionProblem, traits: Traits) -> Workload:
        plain = super().workload(problem, traits)
        return plain._replace(reads=2 * self.queries * self.keys * self.workers)


_SOFTMAX_MULTIPLY_ADDS = {True: 96, False: 16}
"""The approximate cost of the softmax for one score, in multiply-adds, with and without cooperative matrices."""


def listed_tilings(coopmat: bool, family: Family) -> tuple[AttentionTiling, ...]:
    """Return the tilings in a family's profile."""
    for_wide_heads = family.attention.wide_heads if coopmat else family.attention.wide_heads_bf16x6
    wide = (WideHeadTiling(coopmat, queries, keys, workers) for queries, keys, workers in for_wide_heads)
    if not coopmat:
        halves = (replace(_tiling(False, sizes), half=True) for sizes in family.attention.half)
        pieces = (Bf16x6Tiling(False, queries, keys, workers) for queries, keys, workers in family.attention.bf16x6)
        return (*(_tiling(False, sizes) for sizes in family.attention.fma), *halves, *pieces, *wide)
    in_registers = (replace(_tiling(True, sizes), coopmat_regs=True) for sizes in family.attention.coopmat_regs)
    return (*in_registers, *(_tiling(True, sizes) for sizes in family.attention.coopmat), *wide)


def fixed_tiling(coopmat: bool, family: Family) -> AttentionTiling | None:
    """Return the only tiling that a family takes without autotuning, if it has one."""
    sizes = family.attention.fixed_coopmat if coopmat else family.attention.fixed_fma
    return _tiling(coopmat, sizes) if sizes else None


def _tiling(coopmat: bool, sizes: Sequence[int]) -> AttentionTiling:
    queries, keys, workers = sizes[:3]
    return (
        AttentionTiling(True, queries, keys, workers)
        if coopmat
        else AttentionTiling(False, queries, keys, workers, sizes[3])
    )


@lru_cache(maxsize=256)
def fitting_tilings(
    head_dim: int, value_dim: int, coopmat: bool, traits: Traits, half: bool = False
) -> tuple[AttentionTiling, ...]:
    """List the tilings from which `choose` picks for these head sizes."""
    chunk = chunk_width(coopmat or half)
    if head_dim % chunk or value_dim % chunk or traits.max_storage_buffers <= LARGE_INPUTS:
        return ()
    fixed = fixed_tiling(coopmat, traits.family)
    tilings = [fixed] if fixed and not half else listed_tilings(coopmat, traits.family)
    return tuple(tiling for tiling in tilings if tiling.half == half and tiling.fits(head_dim, value_dim, traits))


def options(problem: AttentionProblem, traits: Traits) -> list[AttentionTiling]:
    """List the tilings that can run a problem, each with every useful number of splits, in order of estimated time."""
    results = problem.batches * problem.queries * problem.value_dim
    activations = problem.batches * (problem.queries + problem.keys) * (problem.head_dim + problem.value_dim)
    ranked = []
    for unsplit in listed_tilings(problem.coopmat, traits.family):
        if unsplit.half != problem.half or not unsplit.fits(problem.head_dim, problem.value_dim, traits):
            continue
        work = unsplit.workload(problem, traits)
        is_full = work.registers > traits.family.registers.per_thread * work.threads
        if unsplit.coopmat_regs and problem.masked and is_full:
            continue  # The mask would be spilled.
        max_splits = max(traits.compute_units * 8 // work.groups, 1)
        wanted = [
            replace(unsplit, splits=splits) for splits in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32) if splits <= max_splits
        ]
        _, keys = problem.visited_keys(unsplit.queries)
        nonempty = {ceil_div(keys, option.keys_per_split(keys)) for option in wanted}
        ranked += [
            replace(unsplit, splits=n)
            for n in sorted(nonempty)
            if n == 1 or partials_affordable(n * results, activations)
        ]
    return sorted(ranked, key=lambda option: estimate(option.workload(problem, traits), traits))


@lru_cache(maxsize=4096)
def choose(problem: AttentionProblem, traits: Traits) -> AttentionTiling:
    """Return the tiling with the lowest estimated time, or the family's fixed one."""
    fixed = None if problem.half else fixed_tiling(problem.coopmat, traits.family)
    return fixed or options(problem, traits)[0]
