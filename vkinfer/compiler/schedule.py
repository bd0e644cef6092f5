"""Sorts launches into waves. Those of one wave are independent, so a barrier is needed only between waves."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Launch


class _Writes:
    """The wave that next writes each byte of a storage, or -1: `waves[i]` holds from `edges[i]` to the next edge."""

    def __init__(self) -> None:
        self.edges = [0]
        self.waves = [-1]

    def highest(self, start: int, stop: int) -> int:
        return max(self.waves[bisect_right(self.edges, start) - 1 : bisect_left(self.edges, stop)])

    def add(self, start: int, stop: int, wave: int) -> None:
        first, end = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        self.waves[first:end] = wave, self.waves[end - 1]
        self.edges[first:end] = start, stop


def schedule(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Return the fewest waves, with each launch as late as it can be, which keeps its result alive the least."""
    # Waves are counted from the end. For each storage: the earliest that reads it, and its later writes.
    read_in: dict[Storage, int] = defaultdict(lambda: -1)
    writes: dict[Storage, _Writes] = {}
    waves: list[list[Launch]] = []
    for launch in reversed(launches):
        output = launch.bindings[0]
        wave = read_in[output.storage] + 1
        for storage, start, stop in launch.bindings:
            if storage in writes:
                wave = max(wave, writes[storage].highest(start, stop) + 1)
        for binding in launch.bindings[1:]:
            read_in[binding.storage] = max(read_in[binding.storage], wave)
        writes.setdefault(output.storage, _Writes()).add(output.start, output.stop, wave)
        if wave == len(waves):
            waves.append([])
        waves[wave].append(launch)
    return [wave[::-1] for wave in reversed(waves)]
