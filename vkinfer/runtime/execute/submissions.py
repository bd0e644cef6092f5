"""Parts a plan's work into submissions that a desktop's watchdog will let finish."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import hint, is_symbolic, upper_bound
from vkinfer.gpu import Barrier, Command, Dispatch, Split
from vkinfer.kernels.base.task import Cost

_FLOPS_PER_BYTE = 10
_WAVES_PER_SUBMISSION = 4096
_LONGEST_LAUNCH = 5
"""In submissions. Parts of a launch leave the device idle as they end, so only a longer one is cut."""


def _parts(dispatch: Dispatch, count: int) -> list[Dispatch]:
    """Share out the workgroups, which shaders number through the grid's rows, among about `count` single rows."""
    width, height, _ = dispatch.grid
    total = width * height
    step = min(ceil_div(total, count), width)
    return [
        dispatch._replace(params={**dispatch.params, "first_group": first}, grid=(min(step, total - first), 1, 1))
        for first in range(0, total, step)
    ]


class SubmissionSplitter:
    """`budget` is the effort of one submission. A launch's effort counts its arithmetic and its traffic, in flops."""

    def __init__(self, costs: Sequence[Sequence[Cost]], budget: float) -> None:
        self._budget = budget
        self._efforts = [
            [cost.flops + _FLOPS_PER_BYTE * cost.nbytes for cost in barrier_group] for barrier_group in costs
        ]
        every = [effort for barrier_group in self._efforts for effort in barrier_group]
        may_be_long = sum(map(upper_bound, every)) > budget
        self.symbolic_efforts = Counter(filter(is_symbolic, every) if may_be_long else ())
        """The efforts whose values each call must give, with the number of launches that have them."""

    def allows(self, sizes: Mapping[int, int]) -> bool:
        """Tell whether a plan for many sizes may serve a call. It cannot cut a launch whose size varies."""
        return all(sizes[effort] <= _LONGEST_LAUNCH * self._budget for effort in self.symbolic_efforts)

    def bucket(self, sizes: Mapping[int, int]) -> int:
        """Calls of one level are within twice each other's effort, and can be parted alike. The shortest have 0."""
        total = sum([sizes[effort] * count for effort, count in self.symbolic_efforts.items()])
        return int(2 * total / self._budget).bit_length()

    def arrange(
        self, barrier_groups: Iterable[Iterable[Dispatch]], sizes: Mapping[int, int] | None
    ) -> Iterator[Command]:
        """List the dispatches with barriers and splits, for calls of the level of `sizes`, or else of the trace."""
        budget, spent = self._budget, 0.0
        for barrier_group, efforts in zip(barrier_groups, self._efforts, strict=True):
            yield Barrier()
            spent += budget / _WAVES_PER_SUBMISSION
            for dispatch, planned in zip(barrier_group, efforts, strict=True):
                effort = 2 * sizes[planned] if sizes and planned in self.symbolic_efforts else hint(planned)
                spent += effort
                if spent > budget:
                    yield Split()
                    spent = effort
                is_long = effort > _LONGEST_LAUNCH * budget and not any(map(is_symbolic, (planned, *dispatch.grid)))
                yield dispatch._replace(parts=_parts(dispatch, math.ceil(effort / budget))) if is_long else dispatch
