"""How an attention is cut into blocks of queries and keys, and which cut is chosen."""

from dataclasses import dataclass, replace
from functools import lru_cache

from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload, affordable, estimate
from vkinfer.kernels.base.encoding import LARGE_INPUTS
from vkinfer.kernels.base.storage import chunk_width

STREAMED_WIDTH = 256
"""The most of a head and its values, for each 16 queries, that a subgroup's registers hold."""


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
class AttentionTiling:
    """A workgroup's queries, the keys that it takes at a time, and its size: in subgroups on matrix units."""

    units: bool
    queries: int
    keys: int
    teams: int
    across: int = 16
    splits: int = 1
    """The parts that the keys are split into, each with workgroups of its own."""
    streamed: bool = False
    """Scores stay in the matrix units' fragments, and each subgroup has queries of its own."""

    @property
    def shader(self) -> str:
        """The name of the shader."""
        return "attention_coopmat_regs" if self.streamed else "attention_coopmat" if self.units else "attention_fma"

    def split_keys(self, keys: int) -> int:
        """Return how many of the keys one part covers."""
        return round_up(ceil_div(keys, self.splits), self.keys)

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
        if self.streamed:
            if not traits.known_fragments or self.queries // self.teams // 16 * (head + values) > STREAMED_WIDTH:
                return False
            quads = max(self.queries * (head // 8 + 1), self.keys * ((head + values) // 8 + 2))
        elif self.units and traits.matrix_shape is not None:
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
        return quads * 16 <= traits.max_shared_bytes and threads <= traits.max_threads

    def work(self, problem: AttentionProblem, traits: Traits) -> Workload:
        """Count what the problem takes."""
        threads, width = self.threads(traits), sum(self.padded(problem.head, problem.values, traits))
        scores, rows = self.queries * self.keys, problem.batches * problem.queries
        sharing = self.queries // 16 if self.units and not self.streamed else self.teams
        steps = self.split_keys(problem.keys) // self.keys
        return Workload(
            self.shader,
            self.splits * problem.batches * ceil_div(problem.queries, self.queries),
            threads,
            registers=scores + (self.queries + self.keys) * width * 3 // 4 + 64 * threads,
            steps=steps,
            loads=self.keys * width,
            reads=(self.keys * sharing + (0 if self.units else self.queries * self.across)) * width,
            products=scores * (width + _SOFTMAX_PRODUCTS[self.units]),
            results=self.queries * width,
            partials=self.splits * rows * problem.values if self.splits > 1 else 0,
            gathered=scores * problem.masked,
            filled=ceil_div(problem.keys, self.keys) / (self.splits * steps),
        )


_SOFTMAX_PRODUCTS = {True: 96, False: 16}
"""About what a score's share of the softmax costs, in products on matrix units and in registers."""

UNIT_BLOCKINGS = (
    *(AttentionTiling(True, *sizes, streamed=True) for sizes in [(128, 64, 8), (128, 32, 4), (64, 64, 4), (64, 32, 4)]),
    *(
        AttentionTiling(True, *sizes)
        for sizes in [(64, 64, 8), (64, 32, 4), (32, 64, 8), (32, 32, 4), (16, 64, 4), (16, 32, 2)]
    ),
)
REGISTER_BLOCKINGS = tuple(
    AttentionTiling(False, *sizes) for sizes in [(64, 48, 16), (32, 32, 8), (16, 64, 8), (16, 32, 8), (16, 16, 8)]
)
SOFTWARE_BLOCKINGS = {True: AttentionTiling(True, 16, 32, 8), False: AttentionTiling(False, 16, 8, 16, 8)}


@lru_cache(maxsize=256)
def fitting(head: int, values: int, units: bool, traits: Traits) -> tuple[AttentionTiling, ...]:
    """List the blockings that the device runs for these widths."""
    if head % chunk_width(units) or values % chunk_width(units) or traits.max_storage_buffers <= LARGE_INPUTS:
        return ()
    blockings = [SOFTWARE_BLOCKINGS[units]] if traits.software else UNIT_BLOCKINGS if units else REGISTER_BLOCKINGS
    return tuple(blocking for blocking in blockings if blocking.fits(head, values, traits))


def options(problem: AttentionProblem, traits: Traits) -> list[AttentionTiling]:
    """List the blockings that can run a problem, with each split that may pay, from the one that should be fastest."""
    results = problem.batches * problem.queries * problem.values
    activations = problem.batches * (problem.queries + problem.keys) * (problem.head + problem.values)
    ways = []
    for whole in fitting(problem.head, problem.values, problem.units, replace(traits, software=False)):
        most = max(traits.compute_units * 8 // whole.work(problem, traits).groups, 1)
        wanted = [replace(whole, splits=splits) for splits in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32) if splits <= most]
        filled = {ceil_div(problem.keys, way.split_keys(problem.keys)) for way in wanted}
        ways += [replace(whole, splits=n) for n in sorted(filled) if n == 1 or affordable(n * results, activations)]
    return sorted(ways, key=lambda way: estimate(way.work(problem, traits), traits))


@lru_cache(maxsize=4096)
def choose(problem: AttentionProblem, traits: Traits) -> AttentionTiling:
    """Return the blocking that should be fastest."""
    return SOFTWARE_BLOCKINGS[problem.units] if traits.software else options(problem, traits)[0]
