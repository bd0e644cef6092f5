"""Removes the launches of the global average pooling in squeeze-and-excitation.

The `bottleneck` kernel can add up a few rows as it loads its input. So it does the pooling's last stage, or, if the
kernel before the pooling stores the sums of its tiles, all of it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from vkinfer.compiler.codegen.fusion import readers_and_writers
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.symbolic import always_equal, is_symbolic
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import ElementwiseOp, Job, Scalar
from vkinfer.kernels.matmul import expand_depthwise
from vkinfer.kernels.matmul.bottleneck import Bottleneck
from vkinfer.kernels.reduce.axis import ReduceAxis


def fuse_pooling(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Return the jobs without the sums that their neighbours can do. Storages in `kept` stay as they are."""
    bottlenecks = [(index, job.kernel) for index, job in enumerate(jobs) if isinstance(job.kernel, Bottleneck)]
    if not bottlenecks:
        return jobs
    readers, writers = readers_and_writers(jobs)
    current = dict(enumerate(jobs))

    def writer_of(view: View) -> int | None:
        """Return the one job that writes all that a view reads, in its order."""
        own = writers[view.storage]
        is_plain = len(own) == 1 and view.storage not in kept and view.is_whole and jobs[min(own)].output.is_whole
        return min(own) if is_plain else None

    def sum_before(reader: int, channels: int) -> int | None:
        """Return the job that adds up rows for this one alone."""
        source = jobs[reader].inputs[0]
        index = writer_of(source)
        if index is None or readers[source.storage] != {reader}:
            return None
        return index if _adds_rows(jobs[index], channels) else None

    for index, kernel in bottlenecks:
        job, channels = jobs[index], jobs[index].inputs[0].shape[-1]
        last = sum_before(index, channels)
        count = None if last is None else _divisor(jobs[last])
        if last is None or count is None or max(writers[jobs[last].inputs[0].storage], default=0) > last:
            continue
        if any(view.storage is job.inputs[0].storage for view in (*job.inputs[1:], *job.operands)):
            continue
        stages = [last]
        while (earlier := sum_before(stages[-1], channels)) is not None and not jobs[earlier].steps:
            stages.append(earlier)
        producer, rows = writer_of(jobs[stages[-1]].inputs[0]), job.inputs[0].shape[-2]
        tiles = 0 if producer is None else expand_depthwise.summed_tiles(jobs[producer], rows, channels, traits)
        if producer is not None and tiles and (pooling := kernel.pooling(job, tiles, count, traits)):
            current[producer], sums = expand_depthwise.with_tile_sums(jobs[producer], traits)
            pooling = replace(pooling, reads_float32=True)
        else:
            stages, sums = [last], jobs[last].inputs[0]
            if not (pooling := kernel.pooling(job, _reduction(jobs[last]).size, count, traits)):
                continue
        origins = [origin for stage in reversed(stages) for origin in current.pop(stage).origins]
        inputs = (sums, *job.inputs[1:])
        current[index] = replace(job, kernel=pooling, inputs=inputs, origins=(*dict.fromkeys(origins), *job.origins))
    return list(current.values())


def _reduction(job: Job) -> ReduceAxis:
    assert isinstance(job.kernel, ReduceAxis)
    return job.kernel


def _adds_rows(job: Job, channels: int) -> bool:
    """Tell whether a job adds up a fixed number of dense rows of this length."""
    kernel = job.kernel
    if not (isinstance(kernel, ReduceAxis) and kernel.function == "add" and kernel.floats) or kernel.matmul:
        return False
    is_plain = not job.prologue and job.inputs[0].is_whole and job.inputs[0].storage.dtype in (FLOAT16, FLOAT32)
    return is_plain and not is_symbolic(kernel.size) and always_equal(kernel.inner, channels)


def _divisor(job: Job) -> float | None:
    """Return the number by which a job divides its sums, or None if its epilogue does anything else."""
    source, count = job.result, None
    for task in job.steps:
        first, *others = task.inputs
        if not isinstance(first, View) or first.storage is not source:
            return None
        divisor = others[0] if task.work == ElementwiseOp("divide", FLOAT32, FLOAT32) and count is None else None
        if isinstance(divisor, Scalar) and not is_symbolic(divisor.bits):
            count = float(np.uint32(divisor.bits).view(np.float32))
        elif task.work != ElementwiseOp("cast", FLOAT32, FLOAT16) or task is not job.steps[-1]:
            return None
        source = task.output.storage
    return count
