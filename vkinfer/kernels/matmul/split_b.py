"""The kernel that splits a float32 matmul's right operand into float16 pieces, for `matmul_f16x3`.

It runs in every call. So the device keeps only the exact weights, and they need not be constants.
"""

from dataclasses import dataclass

from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor
from vkinfer.kernels.base.task import Job, Kernel, Launch, TuningChoice
from vkinfer.kernels.matmul.problem import MatMulProblem

BLOCK = 32
"""The rows and the columns of B that one subgroup takes."""
_SUBGROUPS = 4


def split_words(problem: MatMulProblem) -> int:
    """Return the size of B's pieces in 32-bit words. Each block also has a scale for each of its columns."""
    return ceil_div(problem.size_k, BLOCK) * ceil_div(problem.columns, BLOCK) * (BLOCK + 1) * BLOCK


@dataclass(frozen=True)
class SplitB(Kernel):
    """Reads B [K, columns], which may have batch axes of size one."""

    matmul: TuningChoice
    """The choice of the kernel after it. Autotuning counts this kernel's time towards that choice."""

    @property
    def choice(self) -> TuningChoice:
        return self.matmul

    def launch(self, job: Job, traits: Traits) -> Launch:
        (b,) = job.inputs
        size_k, columns = b.shape[-2:]
        k_blocks, column_blocks = ceil_div(size_k, BLOCK), ceil_div(columns, BLOCK)
        encoder = Encoder(job, traits)
        encoder.read_batches(b, 0, chunks=True)
        sizes = {"k_blocks": k_blocks, "size_k": size_k, "columns": columns, "k_pitch": b.strides[-2]}
        return encoder.launch(
            "split_b",
            threads=32 * _SUBGROUPS,
            groups=ceil_div(k_blocks * column_blocks, _SUBGROUPS),
            params={**sizes, "column_blocks": divisor(column_blocks)},
        )
