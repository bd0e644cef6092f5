"""Splits a plan's work into submissions short enough that the system's GPU watchdog does not reset the device."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import hint, is_symbolic, upper_bound
from vkinfer.gpu import Barrier, Command, Dispatch, Split
from vkinfer.kernels.base.task import Cost

_FLOPS_PER_BYTE = 10
_BARRIER_GROUPS_PER_SUBMISSION = 4096
_LONGEST_LAUNCH = 5
"""A launch is split into parts only if it takes more than this many submissions' budgets, since the device goes idle at
the end of each part.
"""


def _parts(dispatch: Dispatch, count: int) -> list[Dispatch]:
    """Divide a dispatch's workgroups among about `count` dispatches, each with a grid of one row.

    Shaders number their workgroups in row-major order, starting from the parameter `first_group`.
    """
    width, height, _ = dispatch.grid
    total = width * height
    per_part = min(ceil_div(total, count), width)
    return [
        dispatch._replace(params={**dispatch.params, "first_group": first}, grid=(min(per_part, total - first), 1, 1))
        for first in range(0, total, per_part)
    ]


class SubmissionSplitter:
    """Decides where one submission ends and the next begins.

    A launch's effort is an estimate of its time, in flops, from its arithmetic and its memory traffic. `budget` is the
    effort that one submission may have.
    """

    def __init__(self, costs: Sequence[Sequence[Cost]], budget: float) -> None:
        self._budget = budget
        self._efforts = [
            [cost.flops + _FLOPS_PER_BYTE * cost.nbytes for cost in barrier_group] for barrier_group in costs
        ]
        efforts = [effort for barrier_group in self._efforts for effort in barrier_group]
        may_be_long = sum(map(upper_bound, efforts)) > budget
        self.symbolic_efforts = Counter(filter(is_symbolic, efforts) if may_be_long else ())
        """The efforts that each call must evaluate, with the number of launches that have each. It is empty if even the
        largest call fits one submission.
        """

    def allows(self, sizes: Mapping[int, int]) -> bool:
        """Tell whether a symbolic plan may serve a call. It cannot split a launch of symbolic size into parts."""
        return all(sizes[effort] <= _LONGEST_LAUNCH * self._budget for effort in self.symbolic_efforts)

    def bucket(self, sizes: Mapping[int, int]) -> int:
        """Return a call's bucket, which is 0 for the shortest calls.

        The efforts of calls in one bucket are within a factor of two, so the calls can share a recording.
        """
        total = sum([sizes[effort] * count for effort, count in self.symbolic_efforts.items()])
        return int(2 * total / self._budget).bit_length()

    def arrange(
        self, barrier_groups: Iterable[Iterable[Dispatch]], sizes: Mapping[int, int] | None
    ) -> Iterator[Command]:
        """List the dispatches with barriers and splits, for the bucket of `sizes`, or else for the traced sizes."""
        budget, spent = self._budget, 0.0
        for barrier_group, efforts in zip(barrier_groups, self._efforts, strict=True):
            yield Barrier()
            spent += budget / _BARRIER_GROUPS_PER_SUBMISSION
            for dispatch, planned in zip(barrier_group, efforts, strict=True):
                effort = 2 * sizes[planned] if sizes and planned in self.symbolic_efforts else hint(planned)
                spent += effort
                if spent > budget:
                    yield Split()
                    spent = effort
                is_long = effort > _LONGEST_LAUNCH * budget and not any(map(is_symbolic, (planned, *dispatch.grid)))
                yield dispatch._replace(parts=_parts(dispatch, math.ceil(effort / budget))) if is_long else dispatch
