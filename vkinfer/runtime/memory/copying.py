"""Copies arrays to and from mapped memory. Large copies use threads: one core reaches a third of the bus's speed."""

import os
from concurrent.futures import wait

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.shapes import ceil_div
from vkinfer.core.workers import Workers

_BYTES_PER_THREAD = 4 << 20
"""Waking an idle core can take as long as copying half of this."""
_MAX_THREADS = min(os.cpu_count() or 1, 4)
_THREADS = Workers(max(_MAX_THREADS - 1, 1), "vkinfer-copy")


def copy_into(target: Array, source: Array) -> Array:
    """Fill a row-major array from one of the same shape, and return it."""
    if target.nbytes < 2 * _BYTES_PER_THREAD or not source.flags.c_contiguous:
        target[...] = source
        return target
    threads = min(target.nbytes // _BYTES_PER_THREAD, _MAX_THREADS)
    into, out_of, step = target.reshape(-1), source.reshape(-1), ceil_div(target.size, threads)
    parts = []
    try:
        for start in range(step, target.size, step):
            parts.append(_THREADS.submit(np.copyto, into[start : start + step], out_of[start : start + step]))
        np.copyto(into[:step], out_of[:step])
        for part in parts:
            part.result()
    except BaseException:
        wait(parts)  # After Ctrl-C, no thread may still be writing when the next run starts.
        raise
    return target
