"""The kernel that dequantises rows of packed weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.partitioning import Partition, independent
from vkinfer.kernels.base.registry import partition_rule
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.matmul.packed_weights import packing_constants
from vkinfer.ops.blocks.lookup import UnpackRows
from vkinfer.ops.packed import PackedMatMul


@dataclass(frozen=True)
class UnpackRowsKernel(Kernel):
    """Reads the quantised values in slots 0 and 1, since packed_weights.glsl expects them in the second."""

    packing: PackedMatMul

    @property
    def exact_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        _, values, scales = job.inputs
        threads, total = threads_for(traits, 128), job.output.size // 4
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, 1, chunks=True)
        return encoder.launch(
            "unpack_rows",
            threads=threads,
            groups=ceil_div(total, threads),
            constants=packing_constants(self.packing, scales),
            params={"quads": divisor(values.shape[1] * 2 // self.packing.bits), "total": total},
        )


@planner(UnpackRows)
def plan_unpack_rows(op: UnpackRows, value: Value, builder: Builder) -> View:
    values, scales = (builder.dense(builder.view(operand)) for operand in value.inputs)
    return builder.emit(
        UnpackRowsKernel(op.packing), [values, values, scales], builder.temporary(value.dtype, value.shape)
    )


@partition_rule(UnpackRows)
def partition_by_rows(_: UnpackRows, value: Value) -> Iterator[Partition]:
    yield independent(value, 0, [0, 0])
