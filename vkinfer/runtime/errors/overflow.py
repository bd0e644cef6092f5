"""Finds the tensors that float16 precision must not narrow after all, because their values do not fit float16.

Weights are checked as they are uploaded. For the other tensors, each launch that turns float32 into float16 has a
record in host memory, which it writes only when a value is too large (shaders/glsl/common/overflow.glsl). Either way
the engine learns which nodes to widen, plans anew, and the run is done again if it can be.
"""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from vkinfer.core.errors import PrecisionError
from vkinfer.gpu import Device
from vkinfer.kernels.base.storage import PADDING, Storage
from vkinfer.kernels.base.task import Launch, Widened

_MAX_NAMED = 3


class OverflowReporter:
    """What one plan tells its engine. `planned` is what the plan had widened, and `found` the engine's list."""

    def __init__(self, planned: Widened, found: list[Widened]) -> None:
        self._planned = planned
        self._found = found

    def report_weights(self, launches: Iterable[Launch], unfit: Sequence[Storage]) -> PrecisionError:
        """Report weights that are too large or too small, through the launches that read them."""
        readers = [x.cost.origins for x in launches if any(binding.storage in unfit for binding in x.bindings)]
        return PrecisionError(self.report_launches(readers, readers))

    def report_launches(self, storing: Sequence[tuple[str, ...]], loading: Sequence[tuple[str, ...]]) -> str:
        """Report the nodes of the launches that overflowed in a store and in a load. Return the error's message."""
        planned = self._planned
        # A node whose result was float32 already has overflowed in a copy of an operand.
        again = [nodes for nodes in storing if planned.stored.issuperset(nodes)]
        stored, computed = ({node for nodes in group for node in nodes} for group in (storing, [*loading, *again]))
        wider = planned | Widened(frozenset(stored), frozenset(computed))
        self._found.append(Widened(everything=True) if wider == planned else wider)
        names = list(dict.fromkeys(nodes[-1] for nodes in (*storing, *loading) if nodes))
        where = ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")
        return (
            f"{where or 'a tensor'}: a value is outside the range of float16, in a run that could not be repeated, "
            "so its results are wrong. That tensor is kept in float32 from now on: run again"
        )


class OverflowRecords:
    """The host memory to which a plan's launches report, for one run at a time."""

    def __init__(self, device: Device, nodes: Sequence[tuple[str, ...]], reporter: OverflowReporter) -> None:
        self._pitch = record_pitch(device)
        self.buffer = device.allocate_staging(len(nodes) * self._pitch, readback=True)
        memory = self.buffer.mapped
        assert memory is not None
        self._memory = memory
        self._zeros = bytes(memory.size)
        self._nodes = nodes
        self._reporter = reporter

    def report(self) -> str | None:
        """After a run, tell the engine what overflowed. Return the error's message, if there is one."""
        if self._memory.tobytes() == self._zeros:
            return None
        flags = self._memory.view(np.uint32).reshape(-1, self._pitch // 4)
        storing, loading = (list(compress(self._nodes, flags[:, site])) for site in (0, 1))
        return self._reporter.report_launches(storing, loading)

    def clear(self) -> None:
        self._memory.fill(0)


def record_pitch(device: Device) -> int:
    """Return the bytes from one launch's record to the next."""
    return max(device.traits.offset_alignment, PADDING)
