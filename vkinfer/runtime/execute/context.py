"""The state that all segments of one engine share."""

from dataclasses import dataclass, field

from vkinfer.gpu import Device
from vkinfer.kernels.base.task import Float32Fallback
from vkinfer.runtime.memory.weights import Weights


@dataclass(eq=False)
class ExecutionContext:
    """What a segment needs from its engine. It refers to no plan, so reference counting alone frees an engine."""

    device: Device
    weights: Weights
    run_count: int = 0
    """The number of calls so far. Seeded random operators mix it in, so calls differ but a session is reproducible."""
    overflows: list[Float32Fallback] = field(default_factory=list)
    """The float16 overflows that runs have found and `Engine.widen` has not handled yet. Any thread may append."""
