"""Times the kernels of a call on the device."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from vkinfer.core.dtypes import Array
from vkinfer.runtime.function import TracedFunction
from vkinfer.runtime.segment import Segment


@dataclass(frozen=True)
class KernelTime:
    """One dispatch, timed by itself. Dispatches of one `wave` overlap in an ordinary run."""

    name: str
    nodes: tuple[str, ...]
    wave: int
    seconds: float
    flops: int
    nbytes: int


def segments(function: TracedFunction, arrays: Sequence[Array], static: Hashable) -> list[Segment]:
    """Run a call, and return its segments, which then hold its inputs."""
    with function.engine.lock:
        chain, _ = function.run_stages(arrays, static)
    return [stage.segment for stage in chain if stage.segment is not None]


def time_kernels(
    function: TracedFunction, arrays: Sequence[Array], static: Hashable, runs: int = 9
) -> list[KernelTime]:
    """Return each dispatch's median time over `runs` runs."""
    times: list[KernelTime] = []
    with function.engine.lock:
        for segment in segments(function, arrays, static):
            recording = function.engine.device.record(segment.commands(), timestamps=True)
            recording.run()
            samples = []
            for _ in range(runs):
                recording.run()
                samples.append(recording.timings())
            first = times[-1].wave + 1 if times else 0
            costs = [(number, cost) for number, wave in enumerate(segment.costs, first) for cost in wave]
            for (number, cost), seconds in zip(costs, zip(*samples, strict=True), strict=True):
                times.append(
                    KernelTime(cost.name, cost.origins, number, statistics.median(seconds), cost.flops, cost.nbytes)
                )
    return times
