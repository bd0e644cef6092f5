"""Sorts launches into barrier groups. The launches of a group are independent, so barriers go only between groups.

A schedule has the fewest groups, unless that takes much more memory than running the launches one at a time would.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from vkinfer.compiler.liveness import Bytes, Liveness
from vkinfer.core.shapes import inverse_order
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Launch

MAX_MEMORY_RATIO = 1.15
"""Launches that overlap may take this many times the memory that they take one at a time."""
SPARE_BYTES = 2 << 20
"""They may always take this much more, which is too little to be worth a barrier."""


class _Writes:
    """The barrier group that was last recorded as writing each byte of a storage, or -1 if none was.

    `groups[i]` applies to the bytes from `edges[i]` to the next edge.
    """

    def __init__(self) -> None:
        self.edges = [0]
        self.groups = [-1]

    def highest(self, start: int, stop: int) -> int:
        return max(self.groups[bisect_right(self.edges, start) - 1 : bisect_left(self.edges, stop)], default=-1)

    def add(self, start: int, stop: int, group: int) -> None:
        if stop <= start:
            return
        first, end = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        self.groups[first:end] = group, self.groups[end - 1]
        self.edges[first:end] = start, stop


class _Frontier:
    """The launches that have been placed so far, from first to last, and the groups in which they use each storage."""

    def __init__(self) -> None:
        self._read_in: dict[Storage, int] = {}
        self._written_in: dict[Storage, int] = {}
        self._writes: dict[Storage, _Writes] = defaultdict(_Writes)

    def earliest(self, launch: Launch) -> int:
        """Return the first group in which the next launch can run."""
        (storage, start, stop), *inputs = launch.bindings
        return 1 + max(
            self._writes[storage].highest(start, stop),
            self._read_in.get(storage, -1),
            *[self._written_in.get(binding.storage, -1) for binding in inputs],
        )

    def place(self, launch: Launch, group: int) -> int:
        """Record that the next launch runs in `group`, and return that."""
        (storage, start, stop), *inputs = launch.bindings
        self._writes[storage].add(start, stop, group)
        self._written_in[storage] = max(self._written_in.get(storage, -1), group)
        for binding in inputs:
            self._read_in[binding.storage] = max(self._read_in.get(binding.storage, -1), group)
        return group


def schedule(
    launches: Sequence[Launch], outside: Collection[Storage] = (), later: Sequence[Launch] = ()
) -> list[list[Launch]]:
    """Return the barrier groups. Storages in `outside` take no memory, and the `later` launches run afterwards.

    A launch runs as late as it can, which keeps its result live the shortest. But a sink, on which no launch depends,
    runs as early as it can, which frees its operands: a decoder stores each layer's keys before the next layer runs.
    """
    if not launches:
        return []
    frontier = _Frontier()
    earliest = [frontier.place(launch, frontier.earliest(launch)) for launch in launches]
    # These count groups from the end.
    latest = _from_the_end(launches, [0] * len(launches), 1)
    last = max(latest)
    sinks = [0 if distance else max(last - early, 0) for distance, early in zip(latest, earliest, strict=True)]
    groups = [last - distance for distance in (_from_the_end(launches, sinks, 1) if any(sinks) else latest)]

    liveness = Liveness(launches, outside, later)
    peak = liveness.peak(groups)
    if peak.max() > SPARE_BYTES:
        # The given order computes all that the first output needs before it turns to the next.
        urgency = _from_the_end(launches, sinks, 0)
        by_sink = sorted(range(len(launches)), key=lambda index: -urgency[index])
        orders = [range(len(launches)), by_sink, _freeing_first(launches, by_sink, outside)]
        needed, order = min(
            ((liveness.peak(inverse_order(order)), order) for order in orders), key=lambda pair: pair[0].prod()
        )
        budget = np.maximum(needed * MAX_MEMORY_RATIO, needed + SPARE_BYTES)
        if (peak > budget).any():
            groups = _within_budget(launches, order, liveness, budget)

    result: list[list[Launch]] = [[] for _ in range(max(groups) + 1)]
    for launch, group in zip(launches, groups, strict=True):
        result[group].append(launch)
    return result


def _from_the_end(launches: Sequence[Launch], least: Sequence[int], step: int) -> list[int]:
    """Give each launch the lowest number from `least` on that is `step` above those of all that must follow it."""
    # For each storage, these hold the highest number so far that reads it, and the numbers that write it.
    read_in: dict[Storage, int] = defaultdict(lambda: -1)
    writes: dict[Storage, _Writes] = {}
    numbers = []
    for launch, lowest in zip(reversed(launches), reversed(least), strict=True):
        output = launch.bindings[0]
        number = max(lowest, read_in[output.storage] + step)
        for storage, start, stop in launch.bindings:
            if storage in writes:
                number = max(number, writes[storage].highest(start, stop) + step)
        for binding in launch.bindings[1:]:
            read_in[binding.storage] = max(read_in[binding.storage], number)
        writes.setdefault(output.storage, _Writes()).add(output.start, output.stop, number)
        numbers.append(number)
    return numbers[::-1]


def _freeing_first(launches: Sequence[Launch], order: Sequence[int], outside: Collection[Storage]) -> list[int]:
    """Return `order` with each launch that needs no more memory than it may free moved up to just after its operands.

    Fusion delays such a launch to where its epilogue was, which may be a concatenation or a sum of many branches.
    A storage's bytes are shared among its writers, and again among its readers.
    """
    writers = Counter(launch.bindings[0].storage for launch in launches)
    readers = Counter(storage for launch in launches for storage in {x.storage for x in launch.bindings[1:]})
    nbytes = {storage: storage.nbytes for storage in writers if storage not in outside}
    frontier, positions = _Frontier(), {}
    for position, index in enumerate(order):
        launch = launches[index]
        output, *inputs = (binding.storage for binding in launch.bindings)
        freed = max((nbytes.get(storage, 0) / readers[storage] for storage in inputs), default=0)
        frees = nbytes.get(output, 0) / writers[output] <= freed
        positions[index] = frontier.place(launch, max(frontier.earliest(launch) - 1, 0) if frees else position)
    return sorted(order, key=positions.__getitem__)


def _within_budget(launches: Sequence[Launch], order: Sequence[int], liveness: Liveness, budget: Bytes) -> list[int]:
    """Take the launches in `order`, and return for each the earliest group from which on there is room for its result.

    An activation counts as live in all later groups until its last user has been placed. So a new last group holds
    just what is live when the launches run one at a time, and always has room.
    """
    first, last = liveness.lifetimes(inverse_order(order))
    allocated = np.zeros((len(order), 2))
    np.add.at(allocated, first, liveness.nbytes)
    freed = defaultdict(list)
    for activation, position in enumerate(last.tolist()):
        freed[position].append(activation)

    frontier, groups, end = _Frontier(), [0] * len(order), 0
    live = np.zeros((len(order) + 1, 2))  # Row `end` stands for all groups that have no launch yet.
    # An activation with several writers is allocated by the first, so the others must not run before that one.
    allocated_in: dict[Storage, int] = {}
    for position, index in enumerate(order):
        launch = launches[index]
        output = launch.bindings[0].storage
        group = max(frontier.earliest(launch), allocated_in.get(output, 0))
        if allocated[position].any():
            full = np.flatnonzero((live[group:end] + allocated[position] > budget).any(1))
            group = allocated_in[output] = group + (int(full[-1]) + 1 if full.size else 0)
        groups[index] = frontier.place(launch, group)
        if group == end:
            end += 1
            live[end] = live[group]
        live[group : end + 1] += allocated[position]
        for activation in freed[position]:
            last_use = max(groups[user] for user in liveness.users[activation])
            live[last_use + 1 : end + 1] -= liveness.nbytes[activation]
    return groups
