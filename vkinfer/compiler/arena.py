"""Assigns activations offsets in one arena, so that those that are live in the same barrier group do not overlap."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate

from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Launch


def assign_offsets(
    barrier_groups: Sequence[Sequence[Launch]], outside: Collection[Storage]
) -> tuple[dict[Storage, int], int]:
    """Return each activation's offset, and the arena's size. Constants and the storages in `outside` get no offset."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for number, group in enumerate(barrier_groups):
        for launch in group:
            for storage, _, _ in launch.bindings:
                if storage.constant is None and storage not in outside:
                    first.setdefault(storage, number)
                    last[storage] = number
    sizes = {storage: round_up(storage.nbytes, ALIGNMENT) for storage in first}

    # Allocating the largest first packs best, but takes time quadratic in the number of live tensors in each barrier
    # group. With many live tensors, allocate in order of first use.
    starts, ends = Counter(first.values()), Counter(last.values())
    live = accumulate(starts[number] - ends[number - 1] for number in range(len(barrier_groups)))
    if sum(count * count for count in live) > 256 * len(first) + (1 << 18):
        return _in_order_of_first_use(sizes, first, last)
    offsets: dict[Storage, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for storage in sorted(sizes, key=lambda storage: -sizes[storage]):
        live_range = range(first[storage], last[storage] + 1)
        offset = offsets[storage] = _first_gap(
            sorted({span for number in live_range for span in taken[number]}), sizes[storage]
        )
        for number in live_range:
            taken[number].append((offset, offset + sizes[storage]))
    return offsets, max((offsets[storage] + sizes[storage] for storage in offsets), default=0)


def _first_gap(spans: Sequence[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in spans:
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset


def _in_order_of_first_use(
    sizes: dict[Storage, int], first: dict[Storage, int], last: dict[Storage, int]
) -> tuple[dict[Storage, int], int]:
    """Allocate in order of first use. Each storage gets the smallest free slot that fits, or a new one."""
    offsets: dict[Storage, int] = {}
    slots: dict[Storage, tuple[int, int]] = {}
    free: list[tuple[int, int]] = []
    by_last_use = sorted(last, key=last.__getitem__, reverse=True)
    end = 0
    for storage, first_use in first.items():
        while last[by_last_use[-1]] < first_use:
            bisect.insort(free, slots[by_last_use.pop()])
        fitting = bisect.bisect_left(free, (sizes[storage], 0))
        if fitting < len(free):
            slots[storage] = free.pop(fitting)
        else:
            slots[storage] = (sizes[storage], end)
            end += sizes[storage]
        offsets[storage] = slots[storage][1]
    return offsets, end
