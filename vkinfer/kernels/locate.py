"""The kernel of `Locate`."""

from dataclasses import dataclass

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.encoding import Encoder, threads_for
from vkinfer.kernels.storage import View
from vkinfer.kernels.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.indexing import Locate


@dataclass(frozen=True)
class CheckIndices(Kernel):
    """Reads the indices, and reports a stray one in its second input."""

    length: int
    wraps: bool

    def launch(self, job: Job, traits: Traits) -> Launch:
        threads, total = threads_for(traits, 128), job.output.size
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read(view)
        return encoder.launch(
            "locate",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"WRAPS": self.wraps},
            params={"size": self.length, "total": total},
        )


@planner(Locate)
def plan_locate(op: Locate, value: Value, builder: Builder) -> View:
    """Write the positions in row-major order."""
    inputs = [builder.view(value.inputs[0]), builder.fault_record(op.name)]
    return builder.emit(CheckIndices(op.length, op.wraps), inputs, builder.temporary(value.dtype, value.shape))
