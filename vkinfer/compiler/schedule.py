"""Sorts launches into waves. Those of one wave are independent, so a barrier is needed only between waves."""

from collections import defaultdict
from collections.abc import Sequence

from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Launch


def schedule(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Return the fewest waves, with each launch as late as it can be, which keeps its result alive the least."""
    # Waves are counted from the end. For each storage: the earliest that reads it, and its later writes.
    read_in: dict[Storage, int] = defaultdict(lambda: -1)
    writes: dict[Storage, list[tuple[int, int, int]]] = defaultdict(list)
    waves: list[list[Launch]] = []
    for launch in reversed(launches):
        output = launch.bindings[0]
        wave = read_in[output.storage] + 1
        for binding in launch.bindings:
            for start, stop, written_in in writes[binding.storage]:
                if start < binding.stop and binding.start < stop:
                    wave = max(wave, written_in + 1)
        for binding in launch.bindings[1:]:
            read_in[binding.storage] = max(read_in[binding.storage], wave)
        writes[output.storage].append((output.start, output.stop, wave))
        if wave == len(waves):
            waves.append([])
        waves[wave].append(launch)
    return [wave[::-1] for wave in reversed(waves)]
