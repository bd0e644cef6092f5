"""Spares new input sizes the wait for pipelines, which a driver takes tenths of a second to build.

The best kernels depend on sizes. Once a function has seen a few signatures, a new one gets a draft: a plan that borrows
its kernels from the nearest size that was planned in earnest, so that its pipelines exist. A draft that is run often
is planned again. Its pipelines are built in the background, and the new plan takes over when they are ready.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future

from vkinfer.compiler import Plan, compile_graph
from vkinfer.compiler.codegen.inplace import Destination
from vkinfer.compiler.codegen.task_builder import KernelChoices
from vkinfer.core.graph import Value
from vkinfer.gpu import Device
from vkinfer.kernels.base.task import Target
from vkinfer.runtime.execute.binding import prepare_pipelines
from vkinfer.runtime.execute.segment import Segment

FIRST_SIGNATURES = 4
"""Among the first so many, a signature waits for its best kernels unless a size within `NEAR` times has done so."""
NEAR = 2
HOT_RUNS = 8
MAX_CACHED_CHOICES = 256


class KernelChoiceCache:
    """The choices of one function's best plans, by the nodes that a plan computes and the size of its tensors."""

    def __init__(self) -> None:
        self.signatures = 0
        self._choices: OrderedDict[tuple[Hashable, int], KernelChoices] = OrderedDict()

    def nearest(self, site: Hashable, size: int) -> KernelChoices | None:
        """Return the choices that a plan should borrow, or None if it should make its own."""
        ratios = {known: max(size / known, known / size) for other, known in self._choices if other == site}
        best = min(ratios, key=ratios.__getitem__, default=None)
        if best is None or self.signatures <= 1 or (self.signatures <= FIRST_SIGNATURES and ratios[best] > NEAR):
            return None
        return self._choices[site, best]

    def add(self, site: Hashable, size: int, choices: KernelChoices) -> None:
        """Remember the choices of a plan whose pipelines exist."""
        self._choices[site, size] = choices
        if len(self._choices) > MAX_CACHED_CHOICES:
            self._choices.popitem(last=False)


class ProvisionalPlan:
    """Compiles a graph, at first from precedents if there are any. `record` makes a plan's segment."""

    def __init__(
        self,
        choice_cache: KernelChoiceCache,
        roots: Sequence[Value],
        given: Mapping[Value, Value],
        record: Callable[[Plan], Segment],
        fed_elements: int,
        into: Sequence[Destination] = (),
    ) -> None:
        self.is_final = False
        self._choice_cache = choice_cache
        self._roots = roots
        self._given = given
        self._into = into
        self._record = record
        self._site = tuple(root.origin for root in roots)
        self._size = fed_elements + sum(root.size for root in roots)
        self._runs = 0
        self._choices: KernelChoices = {}
        self._best: Plan | None = None
        self._building: Sequence[Future[None]] = ()

    def first(self, target: Target, *, borrow: bool) -> Segment:
        """Return the segment to start with."""
        like = self._choice_cache.nearest(self._site, self._size) if borrow else None
        plan = compile_graph(self._roots, target, self._given, like, self._into)
        segment = self._record(plan)
        self._choices = plan.choices
        if not plan.borrowed:
            self._settle(plan)
        return segment

    def better(self, device: Device, target: Target, *, now: bool) -> Segment | None:
        """Count a run, and return the best segment once it can be had without waiting, or with `now` at any price."""
        self._runs += 1
        if self._best is None:
            if self._runs < HOT_RUNS and not now:
                return None
            self._best = compile_graph(self._roots, target, self._given, into=self._into)
            self._building = prepare_pipelines(device, self._best)
        if not (now or all(future.done() for future in self._building)):
            return None
        segment = None if self._best.choices == self._choices else self._record(self._best)
        self._settle(self._best)
        return segment

    def _settle(self, plan: Plan) -> None:
        self.is_final = True
        if plan.choices:
            self._choice_cache.add(self._site, self._size, plan.choices)
