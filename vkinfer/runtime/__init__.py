"""Records plans and replays them."""

from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray
from vkinfer.runtime.plans.engine import Engine
from vkinfer.runtime.plans.function import TracedFunction

__all__ = ["AnyArray", "DeviceArray", "Engine", "TracedFunction"]
