"""Chooses the float32 tensors that float16 precision stores as float16.

Those are the operands and results of products, and what follows from them. Masks, positions and the results of
reductions stay in float32: they are small, and they need its range or its exact integers.
"""

from collections.abc import Collection, Sequence

from vkinfer.core.dtypes import FLOAT32
from vkinfer.kernels.reduce import ReduceAxis
from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Job, Step

_GROWING = frozenset({"multiply", "exp", "power", "divide"})


def narrow(jobs: Sequence[Job], kept: Collection[Storage]) -> None:
    """Mark storages as narrowed. Those in `kept` are seen from outside, and stay as they are."""
    reduced = {job.inputs[0].storage for job in jobs if isinstance(job.kernel, ReduceAxis)}
    exact = {view.storage for job in jobs if job.kernel.exact_inputs for view in job.inputs}

    def mark(storage: Storage) -> None:
        storage.narrowed = storage.dtype == FLOAT32 and storage not in kept and storage not in exact

    for job in jobs:
        if job.kernel.narrow_inputs:
            for view in job.inputs:
                mark(view.storage)
    for job in jobs:
        follows = any(view.storage.narrowed for view in job.inputs + job.operands)
        if job.kernel.narrow_output == "never" or (job.kernel.narrow_output == "like inputs" and not follows):
            continue
        # Squares and exponentials on their way into a sum, as in a norm written out, would overflow.
        last = job.steps[-1].work if job.steps and job.result is None else None
        if not (job.output.storage in reduced and isinstance(last, Step) and last.function in _GROWING):
            mark(job.output.storage)
