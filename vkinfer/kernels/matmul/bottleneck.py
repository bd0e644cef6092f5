"""One kernel for two matmuls of few rows with a narrow layer between them, as in squeeze-and-excitation."""

from dataclasses import dataclass, replace

from vkinfer.core.dtypes import FLOAT16
from vkinfer.core.shapes import ceil_div, next_power_of_two, round_up, same_shape
from vkinfer.core.symbolic import always_equal, hint, is_symbolic
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, repeats_in_rows, threads_for
from vkinfer.kernels.base.splits import MAX_GROWTH
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Job, Kernel, Launch
from vkinfer.kernels.base.teams import team_variant

SHADER = "bottleneck"
MAX_HIDDEN = 64
"""The widest layer between the two. It must also have at most a third of the units of those around it."""
MAX_BLOCKS, MAX_LEAN_BLOCKS = 5, 2
"""The most blocks of 4 x 4 weights that a thread loads at once, and the same on a GPU with few registers."""
MAX_POOLED_LOADS, MAX_POOLING_THREADS = 8, 16
"""The most quads that a thread loads to add up rows, and the most threads that share one quad of those sums."""
_THREADS_AT_ONCE = 2048
"""About as many as one compute unit runs."""


@dataclass(frozen=True)
class Bottleneck(Kernel):
    """Reads x [1, rows, K] and weights [1, K, hidden] and [1, hidden, columns]."""

    threads: int
    pooled: int = 0
    """If not zero, the first input is [rows, pooled, K], and x is its sum along the second axis, over `count`."""
    count: float = 1.0
    rounds: bool = False
    """Whether that x is a float16 tensor."""
    reads_float32: bool = False
    """Whether that input holds float32, whatever the dtype of its storage."""

    def pooling(self, job: Job, pooled: int, count: float, traits: Traits) -> "Bottleneck | None":
        """Return the kernel that finds x from so many rows, or None if a workgroup cannot load them all at once."""
        x = job.inputs[0]
        quads, most = x.shape[-1] // 4, MAX_LEAN_BLOCKS if traits.family.lean_code else MAX_POOLED_LOADS
        sharers = ceil_div(pooled, most)
        threads = max(self.threads, threads_for(traits, next_power_of_two(quads * sharers)))
        if quads * sharers > threads or not 0 < sharers <= MAX_POOLING_THREADS or not 1 <= count < 1 << 24:
            return None
        return Bottleneck(threads, pooled, count, x.storage.dtype == FLOAT16)

    def launch(self, job: Job, traits: Traits) -> Launch:
        x, first, second = job.own_inputs
        (size_k, hidden), columns = first.shape[-2:], second.shape[-1]
        rows = job.output.size // columns
        teams = _teams(hidden)
        parts = ceil_div(columns, 4 * self.threads // teams)
        shader, constants = team_variant(SHADER, traits)
        constants |= {"HIDDEN": hidden, "TEAMS": teams, "BLOCKS": ceil_div(size_k * teams, 4 * self.threads)}
        constants |= {"FIRST_K_MAJOR": _is_k_major(first), "SECOND_K_MAJOR": _is_k_major(second)}
        first_pitch, second_pitch = (view.strides[-1 if _is_k_major(view) else -2] for view in (first, second))
        sizes = {"groups": rows * parts, "size_k": size_k, "columns": columns, "count": self.count}
        sizes["row_pitch"] = self.pooled * size_k if self.pooled else x.strides[-2]
        if self.pooled:
            sharers = min(self.threads * 4 // size_k, self.pooled, MAX_POOLING_THREADS)
            constants |= {"POOLED": self.pooled, "POOLED_QUADS": size_k // 4, "SHARERS": sharers}
            constants |= {"ROUNDS": self.rounds, "READS_FLOAT32": self.reads_float32}
        encoder = Encoder(job, traits)
        for view in job.own_inputs:
            encoder.read_batches(view, 0, chunks=True)
        return encoder.launch(
            shader,
            name=f"{SHADER} {rows}x{columns}x{hidden}x{size_k}",
            threads=self.threads,
            groups=rows * parts,
            constants=constants,
            params={**sizes, "parts": divisor(parts), "first_pitch": first_pitch, "second_pitch": second_pitch},
            flops=2 * rows * hidden * (size_k + columns),
        )


def _teams(hidden: int) -> int:
    return next_power_of_two(ceil_div(hidden, 4))


def _is_k_major(weights: View) -> bool:
    return weights.shape[-2] % 4 == 0 and weights.has_chunks(-2, 4)


def fused(first: Job, second: Job, traits: Traits) -> Job | None:
    """Merge two plain products, if every workgroup can compute the first for its row in less time than a launch."""
    (x, narrowing), widening = first.inputs, second.inputs[1]
    rows, (size_k, hidden), columns = x.shape[-2], narrowing.shape[-2:], widening.shape[-1]
    if any(map(is_symbolic, (hidden, columns, *widening.shape))) or hidden != widening.shape[-2]:
        return None
    if hidden > min(MAX_HIDDEN, size_k // 3, columns // 3) or size_k % 4 or columns % 4 or not x.has_chunks(-1, 4):
        return None
    if not all(_is_k_major(view) or view.has_chunks(-1, 4) for view in (narrowing, widening)):
        return None
    # An operand's last quad may reach past a row, into the next one or into the storage's padding.
    if not all(
        repeats_in_rows(view, hidden)
        or (always_equal(rows, 1) and view.is_whole)
        or same_shape(view.merged().strides, (0,))
        for view in first.operands
    ):
        return None
    blocks = size_k // 4 * _teams(hidden)
    threads = threads_for(traits, max(next_power_of_two(ceil_div(blocks, 2)), 128))
    most_rows = _THREADS_AT_ONCE * traits.compute_units // round_up(columns // 4 * _teams(hidden), threads)
    if blocks > threads * (MAX_LEAN_BLOCKS if traits.family.lean_code else MAX_BLOCKS) or hint(rows) > most_rows:
        return None
    if rows > MAX_GROWTH * most_rows:  # With symbolic rows, this leaves such calls to another plan.
        return None
    return replace(second, kernel=Bottleneck(threads), inputs=(x, narrowing, widening)).after(first)
