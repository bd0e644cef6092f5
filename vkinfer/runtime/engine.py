"""What the functions of one session share."""

import threading
from typing import Literal

from vkinfer.gpu import Device
from vkinfer.kernels.task import Target
from vkinfer.runtime.cache import PlanCache
from vkinfer.runtime.weights import Weights


class Engine:
    """A device, the options to compile with, the uploaded weights and the cached plans."""

    def __init__(
        self, device: Device, precision: Literal["float32", "float16"] = "float32", *, fuse: bool = True
    ) -> None:
        self.device = device
        self.target = Target(device.traits, half=precision == "float16", fuse=fuse)
        self.weights = Weights(device)
        self.plans = PlanCache()
        self.lock = threading.RLock()
        """Held for a whole call, since a plan has one arena."""

    def close(self) -> None:
        """Drop every plan, and with them the weights."""
        with self.lock:
            self.plans.trim(keep=0, most_stages=0)
