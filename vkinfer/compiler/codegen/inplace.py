"""Inputs that are read from the caller's device arrays, and outputs that are written to them, perhaps in place.

The jobs that write to the caller's arrays run after all others. From memory that is overwritten, such a job may read
only the element that it is about to write. If it reads any other, its result is staged through a temporary in the
arena.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkinfer.core.dtypes import DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape
from vkinfer.kernels.base.encoding import Mode, quad_mode
from vkinfer.kernels.base.storage import Storage, View, same_layout
from vkinfer.kernels.base.task import Job


class Geometry(NamedTuple):
    """The strided layout of a tensor within a range of `size` elements."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    size: int

    def view(self) -> View:
        """Return a view with this layout, of a new storage."""
        return View(Storage(self.dtype, self.size), self.shape, self.strides, self.offset)


class StridedInput(Value):
    """A placeholder that kernels read through its own strides, with no copy."""

    __slots__ = ("geometry",)

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry.dtype, geometry.shape)
        self.geometry = geometry


class Destination(NamedTuple):
    """The caller's array to which an output is written."""

    geometry: Geometry
    memory: int
    """Identifies the buffer. Destinations in the same buffer are written one after the other, in order."""
    sharers: Mapping[Value, bool]
    """The inputs in the same buffer, and for each whether its range starts at the same address as this one."""


def hazardous_outputs(
    jobs: Sequence[Job], destinations: Mapping[Storage, Destination], inputs: Mapping[Value, Storage]
) -> set[Storage]:
    """Return the outputs whose jobs read elements that another invocation may already have overwritten."""
    owners: dict[Storage, Storage | None] = {}
    for storage, destination in destinations.items():
        for value, aligned in destination.sharers.items():
            if value in inputs:
                owners[inputs[value]] = storage if aligned and inputs[value] not in owners else None

    def is_safe(job: Job) -> bool:
        output = job.output.merged()
        # An element that shares a word is cleared before it is set, and a driver may move the load between the two.
        whole_words = output.storage.dtype.itemsize >= 4 or (
            job.result is None and quad_mode(output, writes=True) == Mode.CONTIGUOUS
        )
        return not any(view.storage in owners for view in job.inputs) and all(
            whole_words and owners[view.storage] is output.storage and same_layout(view.merged(), output)
            for view in job.operands
            if view.storage in owners
        )

    return {job.output.storage for job in jobs if job.output.storage in destinations and not is_safe(job)}


def in_phases(jobs: Sequence[Job], destinations: Mapping[Storage, Destination]) -> list[Sequence[Job]]:
    """Split jobs into phases that run one after the other.

    The first phase writes no destination. Each later phase writes at most one destination in each buffer.
    """
    if not destinations:
        return [jobs]
    seen: Counter[int] = Counter()
    phases = {}
    for storage, destination in destinations.items():
        seen[destination.memory] += 1
        phases[storage] = seen[destination.memory]
    return [
        [job for job in jobs if phases.get(job.output.storage, 0) == phase] for phase in range(max(seen.values()) + 1)
    ]
