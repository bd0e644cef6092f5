"""The state that segments share: those of one engine, and those of one call."""

import random
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

from vkinfer.gpu import Buffer, Device
from vkinfer.kernels.base.task import Float32Fallback
from vkinfer.runtime.errors.pending import PendingError
from vkinfer.runtime.memory.weights import Weights

SEEDS = random.Random()


class Arenas:
    """The buffers that hold activations. No activation outlives its segment's run, so segments share these."""

    def __init__(self, device: Device) -> None:
        self.requests = 0
        """How often a segment has asked, which it does whenever it takes new memory."""
        self._device = device
        self._buffers: WeakSet[Buffer] = WeakSet()
        self._lock = threading.Lock()

    def take(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return a different buffer of at least each size. A buffer lives as long as a segment holds it."""
        taken: list[Buffer] = []
        with self._lock:
            self.requests += 1
            for size in sizes:
                fitting = [buffer for buffer in self._buffers if buffer.size >= size and buffer not in taken]
                taken.append(min(fitting, key=lambda x: x.size) if fitting else self._device.allocate(size))
                self._buffers.add(taken[-1])
        return taken


@dataclass(eq=False)
class ExecutionContext:
    """What a segment needs from its engine. It refers to no plan, so reference counting alone frees an engine."""

    device: Device
    weights: Weights
    arenas: Arenas
    run_count: int = 0
    """The number of calls so far. Seeded random operators mix it in, so calls differ but a session is reproducible."""
    overflows: list[Float32Fallback] = field(default_factory=list)
    """The float16 overflows that runs have found and `Engine.widen` has not handled yet. Any thread may append."""
    meanwhile: Callable[[], object] | None = None
    """Work for the host, which each run does before it waits for the device. Set it only with the engine's lock."""


class CallState:
    """What the segments of one call pass on to each other. Defaults are on the class, so that a new call is cheap."""

    operands: Sequence[Any]
    run_count: int
    buffers: Mapping[Hashable, Buffer] = MappingProxyType({})
    """What earlier segments have left on the device."""
    pending_errors: Sequence[PendingError] = ()
    """The runs that were not waited for."""

    @cached_property
    def seed(self) -> int:
        """64 random bits, which are the same for the whole call."""
        return SEEDS.getrandbits(64)
