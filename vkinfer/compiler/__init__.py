"""Compiles a graph to a plan: rewrites, layout, fusion, precision, scheduling and memory. It needs no device.

`plan.py` lists the passes in order. It imports `codegen`, which imports `rewrites`, and never the other way round.
"""

from vkinfer.compiler.plan import Plan, compile_graph

__all__ = ["Plan", "compile_graph"]
