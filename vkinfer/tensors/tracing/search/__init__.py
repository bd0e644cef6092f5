"""Finds everything that a call could read: its arguments, closures and globals, and what those refer to.

Python does not report reads, so the search goes by the names in the bytecode. It follows an attribute of any object
that it meets if any function that it meets mentions that name. This finds more than a call really reads, which can
cause a needless trace but never a stale result. `traversal.find_reachable` is the entry point.
"""
