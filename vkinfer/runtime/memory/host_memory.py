"""Hands freed host memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps what threads have freed, which after an upload is about a copy of the weights. Others do not."""
    if sys.platform == "linux":
        release = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if release is not None:
            release(0)
