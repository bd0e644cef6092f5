"""Chooses the float32 tensors that float16 precision stores as float16.

Those are the operands and results of matmuls and convolutions, and what is computed from them. The results of
reductions stay in float32, and so do the values that `sensitivity.py` finds.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Job, Launch


def store_as_float16(jobs: Sequence[Job], kept: Collection[Storage], traits: Traits) -> Sequence[Job]:
    """Mark the storages to hold as float16, and return the same jobs. Those in `kept` stay as they are."""
    exact = {view.storage for job in jobs if job.kernel.exact_inputs for view in job.inputs}
    # A job that stores float16 needs one more binding, through which it reports an overflow.
    exact |= {job.output.storage for job in jobs if len(job.inputs + job.operands) + 2 > traits.max_storage_buffers}

    def mark(storage: Storage) -> None:
        storage.narrowed = storage.dtype == FLOAT32 and not (storage.sensitive or storage in kept or storage in exact)

    for job in jobs:
        if job.kernel.narrow_inputs:
            for view in job.inputs:
                mark(view.storage)
    for job in jobs:
        follows = any(view.storage.narrowed for view in job.inputs + job.operands)
        if job.kernel.narrow_output == "always" or (job.kernel.narrow_output == "like inputs" and follows):
            mark(job.output.storage)
    return jobs


def saturating(launch: Launch) -> Launch:
    """Make a launch clamp what overflows float16, so that the same run also finds overflows in later launches."""
    return replace(launch, constants={**launch.constants, "SATURATES": True}) if launch.may_overflow else launch
