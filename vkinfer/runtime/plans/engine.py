"""The engine: the state that the traced functions of one session share."""

import copy
import dataclasses
import functools
import logging
import operator
import threading

from vkinfer.core.arguments import Precision
from vkinfer.gpu import Device
from vkinfer.kernels.base.task import Target, TunedConfigs
from vkinfer.runtime.execute.context import ExecutionContext
from vkinfer.runtime.memory.weights import Weights
from vkinfer.runtime.plans.plan_cache import PlanCache
from vkinfer.runtime.plans.tuning_cache import TuningCache

_log = logging.getLogger(__name__)


class Engine:
    """A device, the options to compile with, the uploaded weights and the cached plans."""

    def __init__(self, device: Device, precision: Precision = "float32", *, fuse: bool = True) -> None:
        self.device = device
        self.tuning_cache = TuningCache(device.identity, device.traits)
        """The tuning cache, which holds the kernel options that autotuning has chosen for this device."""
        self.target = Target(device.traits, half=precision == "float16", fuse=fuse, tuned=self.tuning_cache)
        self.weights = Weights(device)
        self.plans = PlanCache()
        self.lock = threading.RLock()
        """Held for a whole call, since all runs of a plan use the same arena."""
        self.context = ExecutionContext(device, self.weights)

    def widen(self) -> bool:
        """Make later plans use float32 for the nodes that have overflowed float16. The caller must hold the lock.

        Return whether that changed the target, in which case all cached plans are dropped.
        """
        found = self.context.overflows[:]
        fallback = functools.reduce(operator.or_, found, self.target.fallback)
        changed = fallback != self.target.fallback
        if changed:
            self.plans.trim(keep=0, max_stages=0)
            self.target = dataclasses.replace(self.target, half=not fallback.everything, fallback=fallback)
            _log.info("float16 overflowed, so these nodes use float32: %s", fallback)
        del self.context.overflows[: len(found)]
        return changed

    def retuned(self, tuned: TunedConfigs) -> "Engine":
        """Return an engine with the same weights and lock, which compiles its own plans with other kernel options."""
        engine = copy.copy(self)
        engine.target = dataclasses.replace(self.target, tuned=tuned)
        engine.plans = PlanCache()
        engine.context = dataclasses.replace(self.context, overflows=[])
        return engine

    def close(self) -> None:
        """Drop every plan, which frees the weights too. A forked child does nothing, since its parent owns them."""
        if self.device.forked:
            return
        with self.lock:
            self.plans.trim(keep=0, max_stages=0)
