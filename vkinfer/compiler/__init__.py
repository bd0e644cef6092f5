"""Graph in, plan out: simplification, layout, fusion, precision, scheduling and memory. Needs no device."""

from vkinfer.compiler.plan import Plan, compile_graph

__all__ = ["Plan", "compile_graph"]
