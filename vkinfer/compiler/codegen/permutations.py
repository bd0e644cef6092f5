"""Fuses elementwise ops into a job that stores its results in another order than it computes them.

Fusion lets a kernel write straight into a permutation, such as a pixel shuffle or the merging of windows, but stops
there. The ops that follow, such as a residual, can still join it if they read their other operands in that order too.
"""

from collections.abc import Collection, Sequence

from vkinfer.compiler.codegen.fusion import fits_shader, readers_and_writers
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.shapes import inverse_order
from vkinfer.core.symbolic import always_equal, divides, is_symbolic
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import ElementwiseOp, Job
from vkinfer.kernels.map.elementwise import ElementwiseKernel

_FLOAT_PROGRAM = ElementwiseKernel(wide=False)


def fuse_across_permutations(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Merge each such job with the elementwise job that is its only reader. Storages in `kept` stay in memory."""
    permuting = [index for index, job in enumerate(jobs) if job.output.storage not in kept and _permutes(job)]
    if not permuting:
        return jobs
    readers, writers = readers_and_writers(jobs)
    current = dict(enumerate(jobs))
    for first in permuting:
        between = jobs[first].output.storage
        if first not in current or len(writers[between]) != 1 or len(readers[between]) != 1:
            continue
        (second,) = readers[between]
        if second <= first or second not in current:
            continue
        # The second job moves up to the first, so it must not pass a job on which it depends. A job that has moved
        # already counts at its old place, which is later.
        output = jobs[second].output.storage
        others = [writers[view.storage] for view in jobs[second].operands if view.storage is not between]
        if any(first <= index < second for users in (*others, readers[output], writers[output]) for index in users):
            continue
        if (merged := _merged(jobs[first], jobs[second], traits)) is not None:
            current[first] = merged
            del current[second]
    return list(current.values())


def _permutes(job: Job) -> bool:
    """Tell whether a job's epilogue ends with a store to all of a storage of floats, out of order."""
    output = job.output
    if not job.steps or output.is_whole or output.storage.dtype not in SINGLE_OR_LESS:
        return False
    return (job.kernel.has_epilogue or job.kernel == _FLOAT_PROGRAM) and output.transposed(output.memory_order).is_whole


def _split_at(view: View, length: int) -> View:
    """Split the innermost axis into runs of `length`, as when it covers the channels of several pixels."""
    run = view.shape[-1]
    if (
        is_symbolic(length)
        or always_equal(run, length)
        or not always_equal(view.strides[-1], 1)
        or not divides(length, run)
    ):
        return view
    return view._replace(shape=(*view.shape[:-1], run // length, length), strides=(*view.strides[:-1], length, 1))


def _reordered(view: View, like: View) -> View | None:
    """Return a view's elements in the order in which `like` visits its storage, if that keeps them in long runs."""
    like = _split_at(like, view.merged().shape[-1])
    order = like.memory_order
    split = view.reshaped(like.transposed(order).shape)
    if split is None:
        return None
    result = split.transposed(inverse_order(order)).merged()
    return result if always_equal(result.strides[-1], 1) or always_equal(result.strides[-1], 0) else None


def _merged(first: Job, second: Job, traits: Traits) -> Job | None:
    between = first.output.storage
    if second.kernel != _FLOAT_PROGRAM or any(x.storage is between and not x.is_whole for x in second.operands):
        return None
    others = [view for view in second.operands if view.storage is not between]
    new = {old: view for old in (*others, second.output) if (view := _reordered(old, first.output)) is not None}
    if any(view not in new for view in (*others, second.output)):
        return None
    later = [task.with_views(new) for task in second.steps]
    steps, operands = (*first.steps, *later), tuple(dict.fromkeys([*first.operands, *map(new.__getitem__, others)]))
    length = sum(isinstance(task.work, ElementwiseOp) and task.work.function != "copy" for task in steps)
    scalars = sum(len(task.inputs) - len(task.views) for task in steps)
    if not fits_shader(len(first.inputs) + len(operands), max(length, scalars), traits):
        return None
    origins = tuple(dict.fromkeys([*first.origins, *second.origins]))
    return Job(first.kernel, first.inputs, first.result, steps, operands, new[second.output], origins)
