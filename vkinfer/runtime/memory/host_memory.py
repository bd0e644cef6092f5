"""Hands freed host memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """Make glibc release what threads have freed.

    After an upload, glibc would keep about one copy of the weights. Other C libraries release it by themselves.
    """
    if sys.platform == "linux":
        release = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if release is not None:
            release(0)
