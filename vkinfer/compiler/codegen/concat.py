"""Removes the copy of a tensor into a concatenation, by storing the tensor there from the start.

Fusion already does that where the copy is the tensor's only reader. This pass handles tensors with other readers, such
as a U-Net's skip connections: every job that uses the tensor is redirected to its slice of the concatenation.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from vkinfer.core.shapes import same_shape
from vkinfer.core.symbolic import always_equal, divides, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import WIDEST_CHUNK, Storage, View, runs_backwards
from vkinfer.kernels.base.task import ElementwiseOp, Job


def elide_concat_copies(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Return the jobs without the copies that are no longer needed. Storages in `kept` stay as they are."""
    copies = [index for index, job in enumerate(jobs) if _is_copy(job)]
    if not copies:
        return jobs
    current = dict(enumerate(jobs))
    updated_in_place = {job.output.storage for job in jobs if job.kernel.reads_output}
    users: dict[Storage, set[int]] = defaultdict(set)
    for index, job in current.items():
        for view in (*job.inputs, *job.operands, job.output):
            users[view.storage].add(index)
    for index in copies:
        source, slot = current[index].operands[0], _as_rows(current[index].output)
        old, others = source.storage, users[source.storage] - {index}
        if slot is None or not source.is_whole or old.constant is not None or old in kept or slot.storage in kept:
            continue
        if slot.storage.nbytes > traits.max_binding_bytes or slot.storage in updated_in_place:
            continue
        moved = {other: new for other in others if (new := _moved(current[other], old, slot))}
        if len(moved) == len(others):
            current |= moved
            slot.storage.sensitive |= old.sensitive
            del current[index]
            users[slot.storage] = (users[slot.storage] | others) - {index}
    return list(current.values())


def _is_copy(job: Job) -> bool:
    copies_only = all(isinstance(task.work, ElementwiseOp) and task.work.function == "copy" for task in job.steps)
    return job.result is None and copies_only and len(job.operands) == 1


def _as_rows(view: View) -> View | None:
    """Return a view as [rows, length], if each row is contiguous and aligned for the widest loads."""
    flat = view.merged()
    if len(flat.shape) == 1:
        flat = flat._replace(shape=(1, *flat.shape), strides=(flat.shape[0], *flat.strides))
    return (
        flat
        if len(flat.shape) == 2 and divides(WIDEST_CHUNK, flat.shape[1]) and flat.has_chunks(1, WIDEST_CHUNK)
        else None
    )


def _relocated(view: View, slot: View) -> View | None:
    """Return the view of the same elements once their storage has moved to `slot`. An axis that spans rows splits."""
    (rows, length), pitch = slot.shape, slot.strides[0]
    row, column = divmod(view.offset, length)
    axes: list[tuple[int, int]] = []
    last_column = column
    for size, stride in zip(view.shape, view.strides, strict=True):
        if runs_backwards(stride):
            return None
        if always_equal(size, 1):
            axes.append((size, stride))
        elif divides(length, stride):
            axes.append((size, stride // length * pitch))
        elif (
            upper_bound(rows) > 1
            and divides(stride, length)
            and divides(length, size * stride)
            and upper_bound(size * stride // length) > 1
        ):
            axes += [(size * stride // length, pitch), (length // stride, stride)]
            last_column += length - stride
        else:
            axes.append((size, stride))
            last_column += (size - 1) * stride
    if not always_equal(rows, 1) and upper_bound(last_column - length) >= 0:
        return None
    return View(slot.storage, tuple(a[0] for a in axes), tuple(a[1] for a in axes), slot.offset + row * pitch + column)


def _moved(job: Job, old: Storage, slot: View) -> Job | None:
    """Return the job with the storage `old` moved to `slot`, or None if its kernel cannot use the new layout."""
    if (job.result is not None and not job.kernel.has_epilogue) or any(view.storage is old for view in job.inputs[1:]):
        return None
    new: dict[View, View] = {}
    for view in (*job.inputs, *job.operands, job.output):
        if view.storage is old:
            relocated = _relocated(view, slot)
            # A kernel indexes its own input by axis, so that shape must stay. Other views are only iterated in order.
            if relocated is None or (view in set(job.inputs) and not same_shape(relocated.shape, view.shape)):
                return None
            new[view] = relocated
    return replace(job.with_views(new), result=slot.storage if job.result is old else job.result)
