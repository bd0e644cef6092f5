"""Finds the tensors that must stay float32 in float16 precision, because their values do not fit float16.

Weights are checked as they are uploaded. For other tensors, each launch that converts float32 to float16 has a record
in host memory, which it writes only when a value is too large (shaders/glsl/common/overflow.glsl). In both cases the
engine learns which nodes to widen to float32 and compiles new plans, and the run is repeated if that is possible.
"""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from vkinfer.core.errors import PrecisionError
from vkinfer.gpu import Device
from vkinfer.kernels.base.storage import PADDING, Storage
from vkinfer.kernels.base.task import Float32Fallback, Launch

_MAX_NAMED = 3


class OverflowReporter:
    """Reports one plan's overflows to its engine.

    `planned` has the nodes that were already widened when the plan was compiled. Each report is appended to `found`.
    """

    def __init__(self, planned: Float32Fallback, found: list[Float32Fallback]) -> None:
        self._planned = planned
        self._found = found

    def report_weights(self, launches: Iterable[Launch], out_of_range: Sequence[Storage]) -> PrecisionError:
        """Report the launches that read weights too large or too small for float16. Return the error to raise."""
        readers = [x.cost.origins for x in launches if any(binding.storage in out_of_range for binding in x.bindings)]
        return PrecisionError(self.report_launches(readers, readers))

    def report_launches(self, storing: Sequence[tuple[str, ...]], loading: Sequence[tuple[str, ...]]) -> str:
        """Report the nodes of the launches that overflowed in a store and in a load. Return the error's message."""
        planned = self._planned
        # If a node's result was already float32, the overflow was in a float16 copy of one of its operands.
        already_float32 = [nodes for nodes in storing if planned.stored.issuperset(nodes)]
        stored, computed = (
            {node for nodes in group for node in nodes} for group in (storing, [*loading, *already_float32])
        )
        wider = planned | Float32Fallback(frozenset(stored), frozenset(computed))
        self._found.append(Float32Fallback(everything=True) if wider == planned else wider)
        names = list(dict.fromkeys(nodes[-1] for nodes in (*storing, *loading) if nodes))
        where = ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")
        return (
            f"{where or 'a tensor'}: a value is outside the range of float16, in a run that could not be repeated, "
            "so its results are wrong. That tensor is kept in float32 from now on: run again"
        )


class OverflowRecords:
    """The host memory in which a plan's launches flag overflows. Only one run may use it at a time."""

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
        """After a run, report its overflows to the engine. Return the error's message, or None if there were none."""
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
