"""Records plans and replays them."""

from vkinfer.runtime.engine import Engine
from vkinfer.runtime.function import TracedFunction

__all__ = ["Engine", "TracedFunction"]
