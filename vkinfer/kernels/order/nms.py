"""The kernel of `NMS`, non-maximum suppression."""

from dataclasses import dataclass, replace
from enum import IntEnum

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.nms import NMS

BLOCK = 1024
"""The candidates that one workgroup decides in one launch. This bounds the loops of RESOLVE and SWEEP."""

COUNTERS = 2
"""The words at the start of each list's state, which count its chosen boxes."""
OVERLAP_FLOPS = 16
"""The estimated cost of one IoU test."""


class Phase(IntEnum):
    """The phases of order/nms.comp, whose header describes them."""

    RESOLVE = 0
    SWEEP = 1
    EMIT = 2


@dataclass(frozen=True)
class NMSKernel(Kernel):
    """One phase, for `lists` lists of `size` candidates, from candidate number `first` on."""

    lists: int
    classes: int
    size: int
    limit: int
    phase: Phase = Phase.EMIT
    first: int = 0

    def launch(self, job: Job, traits: Traits) -> Launch:
        threads = threads_for(traits)
        width = {Phase.RESOLVE: threads, Phase.SWEEP: self.size - self.first, Phase.EMIT: self.limit}[self.phase]
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read(view)
        return encoder.launch(
            "nms",
            threads=threads,
            groups=ceil_div(self.lists * width, threads),
            constants={"PHASE": int(self.phase), "BLOCK": BLOCK},
            params={
                "classes": divisor(self.classes),
                "width": divisor(width),
                "lists": self.lists,
                "size": self.size,
                "limit": self.limit,
                "first": self.first,
            },
            flops=0 if self.phase is Phase.EMIT else self.lists * width * min(self.limit, BLOCK) * OVERLAP_FLOPS,
        )


@planner(NMS)
def plan_nms(op: NMS, value: Value, builder: Builder) -> View:
    """Decide one block of candidates at a time, and test all later candidates against its chosen boxes in parallel."""
    inputs = [builder.view(operand) for operand in value.inputs]
    batches, classes, size = inputs[1].shape
    emit = NMSKernel(batches * classes, classes, size, op.limit)
    state = builder.temporary(value.dtype, (emit.lists, COUNTERS + op.limit + size))
    for first in range(0, size, BLOCK):
        if first:
            builder.emit(replace(emit, phase=Phase.SWEEP, first=first), inputs, state)
        builder.emit(replace(emit, phase=Phase.RESOLVE, first=first), inputs, state)
    return builder.emit(emit, [state], builder.temporary(value.dtype, value.shape))
