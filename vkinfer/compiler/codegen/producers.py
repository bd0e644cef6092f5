"""Merges a job into the kernel that reads its result, with the job's elementwise ops as that kernel's prologue.

Each kernel says in `Kernel.absorb` which jobs it can take in. A matmul takes the elementwise ops that make its left
operand, a depthwise convolution the 1 x 1 convolution before it, and a norm the kernel that adds a matmul's splits.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from vkinfer.compiler.codegen.fusion import fits_shader, readers_and_writers
from vkinfer.core.symbolic import always_equal, divides, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import WIDEST_CHUNK, Storage, View
from vkinfer.kernels.base.task import Job
from vkinfer.kernels.map.elementwise import ElementwiseKernel
from vkinfer.kernels.matmul.expand_depthwise import ExpandDepthwise
from vkinfer.kernels.matmul.tiled import TiledMatMul
from vkinfer.kernels.reduce.rows import Rows


def fuse_producers(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Merge each job that its reader can absorb. Storages in `kept` stay as they are."""
    merged = _merge_pairs(jobs, kept, traits)
    # Only this kernel can itself be absorbed, by the last convolution of its block.
    has_blocks = any(isinstance(job.kernel, ExpandDepthwise) for job in merged)
    return _merge_pairs(merged, kept, traits) if has_blocks else merged


def _merge_pairs(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    readers, writers = readers_and_writers(jobs)
    current = dict(enumerate(jobs))
    moves: dict[Storage, View] = {}
    # From the end, so that a 1 x 1 convolution joins the depthwise one before it takes a prologue of its own.
    for second, reader in reversed(list(enumerate(jobs))):
        between = _main_source(reader)
        if second not in current or reader.prologue or between is None or between in kept or len(writers[between]) != 1:
            continue
        (first,) = writers[between]
        if jobs[first].prologue and not isinstance(jobs[first].kernel, ExpandDepthwise):
            continue
        merged = _merged(jobs[first], reader, traits) if first in current and jobs[first].output.is_whole else None
        if merged is None or not _fits(merged, traits):
            continue
        reads = {view.storage for view in (*merged.inputs, *merged.operands)}
        is_overwritten = any(first < index < second for storage in reads for index in writers[storage])
        if is_overwritten or between in reads or reader.output.storage in reads:
            continue
        if readers[between] == {second}:
            current[second] = merged
            del current[first]
        elif writers[reader.output.storage] == {second} and _can_share_output(merged, between, kept, traits):
            # A launch writes only one storage, so the norm's result moves to the end of its input's.
            moves[reader.output.storage] = View(between, (between.size,), (1,), between.size)
            between.size *= 2
            current[first] = replace(merged, output=View.dense(between, (between.size,)))
            del current[second]
    return [_moved(job, moves) for job in current.values()] if moves else list(current.values())


def _main_source(job: Job) -> Storage | None:
    """Return the storage of a kernel's first input, or one of which elementwise ops read two parts."""
    if job.inputs:
        return job.inputs[0].storage
    counts = Counter(view.storage for view in job.operands)
    return next((storage for storage, count in counts.items() if count == 2), None)


def _merged(producer: Job, reader: Job, traits: Traits) -> Job | None:
    if reader.inputs:
        return reader.kernel.absorb(producer, reader, traits) if reader.inputs[0].is_whole else None
    if reader.kernel == ElementwiseKernel(wide=False) and isinstance(producer.kernel, TiledMatMul):
        return producer.kernel.gated(producer, reader)
    return None


def _fits(job: Job, traits: Traits) -> bool:
    assert job.prologue is not None
    steps, views = (*job.prologue.steps, *job.steps), len(job.inputs + job.operands)
    scalars = sum(len(task.inputs) - len(task.views) for task in steps)
    # Beside the views, it binds its output and a record of overflows.
    return fits_shader(views, max(len(steps), scalars), traits) and views + 2 <= traits.max_storage_buffers


def _can_share_output(job: Job, source: Storage, kept: Collection[Storage], traits: Traits) -> bool:
    """Tell whether a norm can write both its result and `source`, which it computes on the way."""
    result = job.output.storage
    if not (isinstance(job.kernel, Rows) and job.output.is_whole) or result in kept:
        return False
    alike = (result.dtype, result.narrowed) == (source.dtype, source.narrowed)
    fits = 2 * source.nbytes <= traits.max_binding_bytes and upper_bound(source.size) < 1 << 30
    return alike and fits and always_equal(result.size, source.size) and divides(WIDEST_CHUNK, source.size)


def _moved(job: Job, moves: dict[Storage, View]) -> Job:
    """Let a job read the storages in `moves` at their new places."""
    new = {
        view: view._replace(storage=place.storage, offset=place.offset + view.offset)
        for view in (*job.inputs, *job.operands)
        if (place := moves.get(view.storage))
    }
    return job.with_views(new) if new else job
