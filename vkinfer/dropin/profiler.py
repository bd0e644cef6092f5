"""The profile that `SessionOptions.enable_profiling` asks for, in onnxruntime's format."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from vkinfer.core.errors import InputError
from vkinfer.dropin.providers import VULKAN

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from vkinfer.runtime.tuning.profile import KernelTime

_MAX_RUNS = 100_000


class Profiler:
    """Keeps the times of the latest runs."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._origin = time.perf_counter()
        self._runs: deque[tuple[float, float, int]] = deque(maxlen=_MAX_RUNS)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Note the time of the run that takes place within the block."""
        start = time.perf_counter()
        yield
        self._runs.append((start - self._origin, time.perf_counter() - start, threading.get_native_id()))

    def save(self, kernels: Sequence[KernelTime]) -> str:
        """Write the runs, and after them the kernels end to end. Return the file's name."""
        try:
            with open(self._path, "w", encoding="ascii") as file:
                json.dump(list(self._events(kernels)), file)
        except OSError as error:
            raise InputError(f"cannot write the profile {self._path}: {error.strerror}") from None
        return self._path

    def _events(self, kernels: Sequence[KernelTime]) -> Iterator[dict[str, Any]]:
        for start, seconds, thread in self._runs.copy():
            yield _event("Session", "model_run", start, seconds, thread, {})
        start = time.perf_counter() - self._origin
        for kernel in kernels:
            op_type, _, name = (kernel.nodes[0] if kernel.nodes else kernel.name).partition(" ")
            details = {"op_name": op_type, "provider": VULKAN, "kernel": kernel.name, "nodes": kernel.nodes}
            yield _event("Node", f"{name[1:-1] or op_type}_kernel_time", start, kernel.seconds, 0, details)
            start += kernel.seconds


def _event(kind: str, name: str, start: float, seconds: float, thread: int, details: dict[str, Any]) -> dict[str, Any]:
    begin, end = round(1e6 * start), round(1e6 * (start + seconds))
    where = {"pid": os.getpid(), "tid": thread}
    return {"cat": kind, **where, "dur": end - begin, "ts": begin, "ph": "X", "name": name, "args": details}
