"""What the functions of one session share."""

import copy
import dataclasses
import functools
import logging
import operator
import threading

from vkinfer.core.arguments import Precision
from vkinfer.gpu import Device
from vkinfer.kernels.base.task import Target, Tuned
from vkinfer.runtime.execute.context import ExecutionContext
from vkinfer.runtime.memory.weights import Weights
from vkinfer.runtime.plans.plan_cache import PlanCache
from vkinfer.runtime.plans.tuning_cache import TuningCache

_log = logging.getLogger(__name__)


class Engine:
    """A device, the options to compile with, the uploaded weights and the cached plans."""

    def __init__(self, device: Device, precision: Precision = "float32", *, fuse: bool = True) -> None:
        self.device = device
        self.winners = TuningCache(device.identity, device.traits)
        self.target = Target(device.traits, half=precision == "float16", fuse=fuse, tuned=self.winners)
        self.weights = Weights(device)
        self.plans = PlanCache()
        self.lock = threading.RLock()
        """Held for a whole call, since a plan has one arena."""
        self.context = ExecutionContext(device, self.weights)

    def widen(self) -> bool:
        """Allow for the overflows so far in all later plans. Tell whether that changed any. The caller has the lock."""
        found = self.context.overflows[:]
        widened = functools.reduce(operator.or_, found, self.target.widened)
        changed = widened != self.target.widened
        if changed:
            self.plans.trim(keep=0, max_stages=0)
            self.target = dataclasses.replace(self.target, half=not widened.everything, widened=widened)
            _log.info("float16 overflowed, so these nodes use float32: %s", widened)
        del self.context.overflows[: len(found)]
        return changed

    def retuned(self, tuned: Tuned) -> "Engine":
        """Return an engine with the same weights and lock, which makes its own plans with other options."""
        engine = copy.copy(self)
        engine.target = dataclasses.replace(self.target, tuned=tuned)
        engine.plans = PlanCache()
        engine.context = dataclasses.replace(self.context, overflows=[])
        return engine

    def close(self) -> None:
        """Drop every plan, and with them the weights. In a forked child they are the parent's."""
        if self.device.forked:
            return
        with self.lock:
            self.plans.trim(keep=0, max_stages=0)
