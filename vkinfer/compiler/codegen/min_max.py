"""Lets the kernel that makes a tensor find its range too, so that quantising it dynamically adds no wave.

A launch writes only one storage. So the extremes move to the end of the tensor's own, where a launch that runs beside
earlier ones clears them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.shapes import round_up
from vkinfer.core.symbolic import always_equal, hint, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import ElementwiseOp, Job, Scalar, Task
from vkinfer.kernels.int8.min_max import MinMaxKernel, WithMinMax
from vkinfer.kernels.int8.quantized_matmul import Int8MatMul
from vkinfer.kernels.map.elementwise import Program
from vkinfer.ops.quantized import EXTREMES

MAX_NOTED = 1 << 18
"""Past this many elements, a pair of atomics for each quad costs more than a launch. `Int8MatMul` needs far fewer."""


def fuse_min_max(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Return the jobs without the searches that another can do. Storages in `kept` stay as they are."""
    searches = [job for job in jobs if isinstance(job.kernel, MinMaxKernel)]
    if not searches:
        return jobs
    writers: dict[Storage, list[Job]] = defaultdict(list)
    for job in jobs:
        writers[job.output.storage].append(job)
    stepped = {view.storage for job in jobs for view in job.operands}
    homes: dict[Storage, View] = {}
    noting: dict[Job, View] = {}
    for search in searches:
        storage = search.inputs[0].storage
        start = round_up(upper_bound(storage.size), traits.offset_alignment)
        if not (search.inputs[0].is_whole and search.output.is_whole):
            continue
        if storage in kept or search.output.storage in kept or search.output.storage in stepped:
            continue
        if _can_note(writers[storage]) and (start + EXTREMES) * 4 <= traits.max_binding_bytes:
            storage.size = start + EXTREMES
            homes[search.output.storage] = noting[writers[storage][0]] = View(storage, (EXTREMES,), (1,), start)

    result = []
    for job in jobs:
        if job.output.storage in homes:
            continue
        moved = replace(job, inputs=tuple(_moved(view, homes.get(view.storage)) for view in job.inputs))
        if home := noting.get(job):
            clear = Task(ElementwiseOp("copy", FLOAT32, FLOAT32), (Scalar(0),), home, "")
            result.append(Job(Program(wide=False), (), None, (clear,), (), home, job.origins))
            moved = replace(moved, kernel=WithMinMax(job.kernel, home.offset))
        result.append(moved)
    return result


def _can_note(writers: Sequence[Job]) -> bool:
    if len(writers) != 1:
        return False
    kernel, output = writers[0].kernel, writers[0].output
    storage = output.storage
    cheap = isinstance(kernel, Int8MatMul) or hint(storage.size) <= MAX_NOTED
    return cheap and always_equal(output.size, storage.size) and (kernel.has_epilogue or kernel == Program(wide=False))


def _moved(view: View, home: View | None) -> View:
    return view if home is None else view._replace(storage=home.storage, offset=home.offset + view.offset)
