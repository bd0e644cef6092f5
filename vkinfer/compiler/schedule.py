"""Sorts launches into waves. Those of one wave are independent, so a barrier is needed only between waves."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Launch


class _Writes:
    """The wave that next writes each byte of a storage, or -1: `waves[i]` holds from `edges[i]` to the next edge."""

    def __init__(self) -> None:
        self.edges = [0]
        self.barrier_groups = [-1]

    def highest(self, start: int, stop: int) -> int:
        return max(self.barrier_groups[bisect_right(self.edges, start) - 1 : bisect_left(self.edges, stop)])

    def add(self, start: int, stop: int, barrier_group: int) -> None:
        first, end = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        self.barrier_groups[first:end] = barrier_group, self.barrier_groups[end - 1]
        self.edges[first:end] = start, stop


def schedule(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Return the fewest waves, with each launch as late as it can be, which keeps its result alive the least."""
    # Waves are counted from the end. For each storage: the earliest that reads it, and its later writes.
    read_in: dict[Storage, int] = defaultdict(lambda: -1)
    writes: dict[Storage, _Writes] = {}
    barrier_groups: list[list[Launch]] = []
    for launch in reversed(launches):
        output = launch.bindings[0]
        barrier_group = read_in[output.storage] + 1
        for storage, start, stop in launch.bindings:
            if storage in writes:
                barrier_group = max(barrier_group, writes[storage].highest(start, stop) + 1)
        for binding in launch.bindings[1:]:
            read_in[binding.storage] = max(read_in[binding.storage], barrier_group)
        writes.setdefault(output.storage, _Writes()).add(output.start, output.stop, barrier_group)
        if barrier_group == len(barrier_groups):
            barrier_groups.append([])
        barrier_groups[barrier_group].append(launch)
    return [barrier_group[::-1] for barrier_group in reversed(barrier_groups)]
