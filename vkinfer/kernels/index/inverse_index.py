"""The kernel of `InverseIndex`, which finds for each target of a scatter the last update that goes there."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, scalar, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.scattering import InverseIndex


@dataclass(frozen=True)
class InverseIndexKernel(Kernel):
    """Writes each position to the output element that it targets, by atomic maximum. The output must start as -1."""

    def launch(self, job: Job, traits: Traits) -> Launch:
        (targets,) = job.inputs
        threads = threads_for(traits, 128)
        encoder = Encoder(job, traits)
        encoder.read(targets)
        params = {"size": job.output.size, "total": targets.size}
        return encoder.launch("inverse_index", threads=threads, groups=ceil_div(targets.size, threads), params=params)


@planner(InverseIndex)
def plan_inverse_index(op: InverseIndex, value: Value, builder: Builder) -> View:
    """Fill the result with -1, and then run the kernel on it."""
    targets = builder.view(value.inputs[0])
    output = builder.temporary(value.dtype, value.shape)
    builder.copy(scalar(np.array(-1, value.dtype)), output)
    return builder.emit(InverseIndexKernel(), [targets], output)
