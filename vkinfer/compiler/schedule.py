"""Sorts launches into barrier groups. The launches of a group are independent, so barriers go only between groups."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Launch


class _Writes:
    """The barrier group that next writes each byte of a storage, or -1 if none does.

    `groups[i]` applies to the bytes from `edges[i]` to the next edge.
    """

    def __init__(self) -> None:
        self.edges = [0]
        self.groups = [-1]

    def highest(self, start: int, stop: int) -> int:
        return max(self.groups[bisect_right(self.edges, start) - 1 : bisect_left(self.edges, stop)])

    def add(self, start: int, stop: int, group: int) -> None:
        first, end = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        self.groups[first:end] = group, self.groups[end - 1]
        self.edges[first:end] = start, stop


def schedule(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Return the fewest barrier groups. Each launch runs as late as it can, which keeps its result live the
    shortest."""
    # Launches are visited last to first, and groups are numbered from the end. For each storage, these hold the
    # earliest group so far that reads it, and the groups that write it.
    read_in: dict[Storage, int] = defaultdict(lambda: -1)
    writes: dict[Storage, _Writes] = {}
    groups: list[list[Launch]] = []
    for launch in reversed(launches):
        output = launch.bindings[0]
        group = read_in[output.storage] + 1
        for storage, start, stop in launch.bindings:
            if storage in writes:
                group = max(group, writes[storage].highest(start, stop) + 1)
        for binding in launch.bindings[1:]:
            read_in[binding.storage] = max(read_in[binding.storage], group)
        writes.setdefault(output.storage, _Writes()).add(output.start, output.stop, group)
        if group == len(groups):
            groups.append([])
        groups[group].append(launch)
    return [group[::-1] for group in reversed(groups)]
