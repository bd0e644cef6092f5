"""Operands that lie in a caller's memory, and results that are written there, perhaps over those operands.

The jobs that overwrite run after all others. Each may read, of all that is overwritten, only the very elements that
it writes. A result whose job reads more takes a detour through the arena.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkinfer.core.dtypes import DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape
from vkinfer.kernels.base.encoding import Mode, quad_mode
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import Job


class Geometry(NamedTuple):
    """How a tensor lies in a run of `size` elements."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    size: int

    def view(self) -> View:
        """Return the tensor in a storage of its own."""
        return View(Storage(self.dtype, self.size), self.shape, self.strides, self.offset)


class StridedInput(Value):
    """A placeholder that kernels read where it lies."""

    __slots__ = ("geometry",)

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry.dtype, geometry.shape)
        self.geometry = geometry


class Destination(NamedTuple):
    """Where a result is written."""

    geometry: Geometry
    memory: int
    """Equal for destinations in one buffer. They are written in order."""
    sharers: Mapping[Value, bool]
    """The inputs in that buffer, and whether the run of each starts where this one does."""


def unsafe(
    jobs: Sequence[Job], written: Mapping[Storage, Destination], inputs: Mapping[Value, Storage]
) -> set[Storage]:
    """Return the destinations whose jobs read elements that another invocation may have overwritten."""
    owners: dict[Storage, Storage | None] = {}
    for storage, destination in written.items():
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
            whole_words and owners[view.storage] is output.storage and view.merged()[1:] == output[1:]
            for view in job.operands
            if view.storage in owners
        )

    return {job.output.storage for job in jobs if job.output.storage in written and not is_safe(job)}


def in_turns(jobs: Sequence[Job], written: Mapping[Storage, Destination]) -> list[Sequence[Job]]:
    """Part jobs into those that overwrite nothing, and rounds that each write a buffer through one destination."""
    if not written:
        return [jobs]
    seen: Counter[int] = Counter()
    turns = {}
    for storage, destination in written.items():
        seen[destination.memory] += 1
        turns[storage] = seen[destination.memory]
    return [[job for job in jobs if turns.get(job.output.storage, 0) == turn] for turn in range(max(seen.values()) + 1)]
