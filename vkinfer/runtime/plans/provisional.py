"""Provisional plans, which let a new input size run without waiting for pipelines.

The best kernels depend on sizes, and a driver takes tenths of a second to build a pipeline. Once a function has seen a
few signatures, a new one gets a provisional plan. That plan borrows the kernel choices of the nearest size that has its
best plan, so its pipelines exist already. A provisional plan that runs often is compiled again with its own choices.
The new pipelines are built in the background, and the new plan takes over when they are ready.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future

from vkinfer.compiler import Plan, compile_graph
from vkinfer.compiler.codegen.inplace import Destination
from vkinfer.core.graph import Value
from vkinfer.gpu import Device
from vkinfer.kernels.base.choices import KernelChoices
from vkinfer.kernels.base.task import Target
from vkinfer.runtime.execute.binding import prepare_pipelines
from vkinfer.runtime.execute.segment import Segment

FIRST_SIGNATURES = 4
"""A function's first few signatures borrow kernel choices only from a size within a factor of `NEAR`. If there is none,
they wait for their own pipelines.
"""
NEAR = 2
HOT_RUNS = 8
"""After this many runs, a provisional plan is compiled again."""
MAX_CACHED_CHOICES = 256


class KernelChoiceCache:
    """The kernel choices of one function's best plans.

    The key is the names of the nodes that produce a plan's outputs, and the total size of its inputs and outputs.
    """

    def __init__(self) -> None:
        self.signatures = 0
        """The number of calls for which the function has needed an exact trace."""
        self._choices: OrderedDict[tuple[Hashable, int], KernelChoices] = OrderedDict()

    def nearest(self, origins: Hashable, size: int) -> KernelChoices | None:
        """Return the choices that a plan should borrow, or None if it should make its own."""
        ratios = {known: max(size / known, known / size) for other, known in self._choices if other == origins}
        best = min(ratios, key=ratios.__getitem__, default=None)
        if best is None or self.signatures <= 1 or (self.signatures <= FIRST_SIGNATURES and ratios[best] > NEAR):
            return None
        return self._choices[origins, best]

    def add(self, origins: Hashable, size: int, choices: KernelChoices) -> None:
        """Remember the choices of a plan whose pipelines exist."""
        self._choices[origins, size] = choices
        if len(self._choices) > MAX_CACHED_CHOICES:
            self._choices.popitem(last=False)


class ProvisionalPlan:
    """Compiles a graph, first with borrowed kernel choices if there are any, and later with its own."""

    def __init__(
        self,
        choice_cache: KernelChoiceCache,
        roots: Sequence[Value],
        given: Mapping[Value, Value],
        make_segment: Callable[[Plan], Segment],
        fed_elements: int,
        into: Sequence[Destination] = (),
    ) -> None:
        self.is_final = False
        self._choice_cache = choice_cache
        self._roots = roots
        self._given = given
        self._into = into
        self._make_segment = make_segment
        self._origins = tuple(root.origin for root in roots)
        self._size = fed_elements + sum(root.size for root in roots)
        self._runs = 0
        self._choices: KernelChoices = {}
        self._best: Plan | None = None
        self._building: Sequence[Future[None]] = ()

    def initial_segment(self, target: Target, *, borrow: bool) -> Segment:
        """Compile the graph, with cached kernel choices if `borrow` allows, and return its segment."""
        like = self._choice_cache.nearest(self._origins, self._size) if borrow else None
        plan = compile_graph(self._roots, target, self._given, like, self._into)
        segment = self._make_segment(plan)
        self._choices = plan.choices
        if not plan.borrowed:
            self._finalise(plan)
        return segment

    def improved_segment(self, device: Device, target: Target, *, now: bool) -> Segment | None:
        """Count a run. Return the best plan's segment if its pipelines are ready, or with `now` wait for them.

        Return None if the current segment should stay. `is_final` tells whether there is any need to ask again.
        """
        self._runs += 1
        if self._best is None:
            if self._runs < HOT_RUNS and not now:
                return None
            self._best = compile_graph(self._roots, target, self._given, into=self._into)
            self._building = prepare_pipelines(device, self._best)
        if not (now or all(future.done() for future in self._building)):
            return None
        segment = None if self._best.choices == self._choices else self._make_segment(self._best)
        self._finalise(self._best)
        return segment

    def _finalise(self, plan: Plan) -> None:
        self.is_final = True
        if plan.choices:
            self._choice_cache.add(self._origins, self._size, plan.choices)
