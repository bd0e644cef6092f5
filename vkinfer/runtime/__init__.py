"""Records plans and replays them."""

from vkinfer.runtime.engine import Engine
from vkinfer.runtime.function import TracedFunction
from vkinfer.runtime.resident import Operand, Resident

__all__ = ["Engine", "Operand", "Resident", "TracedFunction"]
