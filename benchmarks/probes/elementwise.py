"""A jitted chain of elementwise operations, against plain copies of as many bytes. Both read and write each once."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.probes.support import require_right
from benchmarks.results import Reading
from benchmarks.timing import relative_error, sample

SIZE = 64 << 20
CALLS = 10
"""Calls between two waits for the device."""
CHECKED = slice(None, None, 997)
TOLERANCE = 1e-5


def ten_operations(x: Any) -> Any:
    y = np.tanh(x * 1.5 + 0.25)
    return np.maximum(np.sqrt(abs(y) + 1) * x / 3 - y, -0.5)


def chain(seconds: float, size: int = SIZE) -> Reading:
    import vkinfer
    from vkinfer.gpu import Copy, Span, open_device

    array = np.random.default_rng(0).standard_normal(size, np.float32)
    x, jitted = vkinfer.tensor(array), vkinfer.jit(ten_operations)
    error = relative_error(jitted(x).numpy()[CHECKED], ten_operations(array[CHECKED].astype(np.float64)))
    require_right(error, TOLERANCE)

    device = open_device(x.device.index)
    source, target = (Span(device.allocate(array.nbytes), 0, array.nbytes) for _ in range(2))
    device.upload(source, array)
    transfers = [device.record([Copy(source, target)]) for _ in range(CALLS)]

    def bandwidth(call: Callable[[int], object]) -> float:
        return _bandwidth(call, device.synchronize, array.nbytes, seconds)

    copies = {"transfer": bandwidth(lambda n: transfers[n].submit()), "kernel": bandwidth(lambda _: x.copy())}
    fastest = max(copies, key=copies.__getitem__)
    values = {"gb_per_s": bandwidth(lambda _: jitted(x)), "copy_gb_per_s": copies[fastest], "error": error}
    return Reading(values | {f"{way}_gb_per_s": rate for way, rate in copies.items()}, f"a Vulkan {fastest}")


def cuda_copy(seconds: float) -> Reading:
    """A copy that owes nothing to vkinfer's kernels."""
    import torch

    source = torch.randn(SIZE, device="cuda")
    target = torch.empty_like(source)
    return Reading(
        {"copy_gb_per_s": _bandwidth(lambda _: target.copy_(source), torch.cuda.synchronize, 4 * SIZE, seconds)}
    )


def _bandwidth(call: Callable[[int], object], wait: Callable[[], None], nbytes: int, seconds: float) -> float:
    def run() -> None:
        for number in range(CALLS):
            call(number)
        wait()

    return 2 * nbytes * CALLS / statistics.median(sample(run, seconds)) / 1e6
