"""The kernel of `Scan`: cumulative sums, products, minima, maxima and log-sum-exp."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import OPCODES, Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.scanning import Scan

MAX_SERIAL_LENGTH = 128
"""One invocation scans a whole axis up to this length, which costs less than the two launches of another level."""

CHUNK = 32
"""The elements that one invocation scans of a longer axis."""


@dataclass(frozen=True)
class ScanLevel(Kernel):
    """Scans chunks of [outer, size, inner]. Its inputs are the elements, the labels and, if any, the scanned totals.

    Labels divide the axis into segments that are scanned separately. Without labels, the elements are bound again in
    that slot, so that the totals keep their slot.
    """

    function: str
    size: int
    inner: int
    labelled: bool
    span: int = 1
    """How many positions of the original axis one element of this level covers."""
    totals: bool = False
    """Whether only the last result of each chunk is stored."""

    @property
    def chunk(self) -> int:
        """How many elements of the axis one invocation scans."""
        return self.size if upper_bound(self.size) <= MAX_SERIAL_LENGTH else CHUNK

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        threads, chunks = threads_for(traits, 64), ceil_div(self.size, self.chunk)
        total = job.inputs[0].size // self.size * chunks
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read(view)
        return encoder.launch(
            "scan.rare" if self.function == "logaddexp" else "scan.common",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={
                "OP": OPCODES["log" if self.function == "logaddexp" else self.function],
                "TOTALS": self.totals,
                "LABELLED": self.labelled,
            },
            params={
                "inner": divisor(self.inner),
                "chunks": divisor(chunks),
                "total": total,
                "size": self.size,
                "chunk": self.chunk,
                "span": self.span,
                "label_count": job.inputs[1].size,
            },
            flops=job.inputs[0].size,
        )


@planner(Scan)
def plan_scan(op: Scan, value: Value, builder: Builder) -> View:
    """Reduce each chunk, scan those totals recursively, and then scan each chunk starting from the total before it."""
    source, *labels = (builder.view(operand) for operand in value.inputs)
    order = source.memory_order
    source, axis = source.transposed(order), order.index(op.axis)

    def scan(level: ScanLevel, elements: View, output: View) -> View:
        inputs = [elements, labels[0] if labels else elements]
        if upper_bound(level.size) > MAX_SERIAL_LENGTH:
            chunks = ceil_div(level.size, level.chunk)
            shape = (elements.size // level.size * chunks,)
            totals = builder.emit(replace(level, totals=True), inputs, builder.temporary(value.dtype, shape))
            above = replace(level, size=chunks, span=level.span * level.chunk)
            inputs.append(scan(above, totals, builder.temporary(value.dtype, shape)))
        return builder.emit(level, inputs, output)

    output = builder.temporary(value.dtype, value.shape, order)
    first = ScanLevel(op.function, source.shape[axis], math.prod(source.shape[axis + 1 :]), bool(labels))
    scan(first, source, output.transposed(order))
    return output
