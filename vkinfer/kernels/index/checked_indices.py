"""The kernel of `CheckedIndices`, which bounds-checks indices and makes them non-negative."""

from dataclasses import dataclass

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.indexing import CheckedIndices


@dataclass(frozen=True)
class CheckedIndicesKernel(Kernel):
    """Converts indices to positions below `length`. Its second input is the record for an out-of-range index."""

    length: int
    wraps: bool

    def launch(self, job: Job, traits: Traits) -> Launch:
        threads, total = threads_for(traits, 128), job.output.size
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read(view)
        return encoder.launch(
            "checked_indices",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"WRAPS": self.wraps},
            params={"size": self.length, "total": total},
        )


@planner(CheckedIndices)
def plan_checked_indices(op: CheckedIndices, value: Value, builder: Builder) -> View:
    """Write the positions in row-major order."""
    inputs = [builder.view(value.inputs[0]), builder.index_check_record(op.name)]
    return builder.emit(CheckedIndicesKernel(op.length, op.wraps), inputs, builder.temporary(value.dtype, value.shape))
