"""The device that `VKINFER_DEBUG=1` opens. It logs in a subclass, so the ordinary device pays nothing for logging."""

import logging
import time
from collections.abc import Collection, Iterable
from typing import Any

from numpy.typing import NDArray

from vkinfer.core.text import printable
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory.allocator import Buffer, Role, format_bytes
from vkinfer.gpu.settings import is_switched_on
from vkinfer.gpu.submission.commands import Command, Copy, Dispatch, Span, work_in
from vkinfer.gpu.submission.frames import Submission
from vkinfer.gpu.submission.recording import Recording
from vkinfer.gpu.vulkan.physical import DeviceInfo, PhysicalDevice

_log = logging.getLogger(__name__)


def is_requested() -> bool:
    return is_switched_on("VKINFER_DEBUG")


def _log_to_stderr() -> None:
    logger = logging.getLogger("vkinfer")
    logger.setLevel(logging.DEBUG)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("vkinfer %(relativeCreated)9.1f ms  %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False  # The program's own handlers would repeat each line.


def _ms_since(start: float) -> float:
    return 1e3 * (time.perf_counter() - start)


class LoggedDevice(Device):
    def __init__(self, physical: PhysicalDevice, info: DeviceInfo) -> None:
        _log_to_stderr()
        start = time.perf_counter()
        super().__init__(physical, info)
        _log.debug("open device %d, %s: %.1f ms", info.index, info.name, _ms_since(start))
        for name, value in self.traits.describe().items():
            _log.debug("limit %s = %s", name, value)

    def upload(self, span: Span, data: NDArray[Any]) -> None:
        start = time.perf_counter()
        super().upload(span, data)
        _log.debug("upload %s: %.3f ms on the host", format_bytes(data.nbytes), _ms_since(start))

    def download(self, span: Span) -> NDArray[Any]:
        start = time.perf_counter()
        data = super().download(span)
        _log.debug("download %s: %.3f ms", format_bytes(span.size), _ms_since(start))
        return data

    def record(
        self, commands: Iterable[Command], *, timestamps: bool = False, external: Collection[Buffer] = ()
    ) -> Recording:
        self._collect()
        return _LoggedRecording(self, list(commands), timestamps or bool(self.timestamp_bits), external)

    def _allocate(self, nbytes: int, role: Role, upcoming: Collection[int] = ()) -> Buffer:
        start = time.perf_counter()
        buffer = super()._allocate(nbytes, role, upcoming)
        size, kind = format_bytes(nbytes), buffer.block.type_index
        _log.debug("allocate %s for %s, memory type %d: %.3f ms", size, role, kind, _ms_since(start))
        return buffer


class _LoggedRecording(Recording):
    def __init__(self, device: Device, commands: list[Command], timestamps: bool, external: Collection[Buffer]) -> None:
        start = time.perf_counter()
        super().__init__(device, commands, timestamps, external)
        # The bindings are dropped, since a recording must not keep external buffers alive.
        self._commands = [
            command._replace(bindings=()) if isinstance(command, Dispatch) else command for command in work_in(commands)
        ]
        _log.debug("record %d commands: %.1f ms", len(self._commands), _ms_since(start))

    def submit(self, run: Submission | None = None) -> None:
        """Submit and wait, so that asynchronous work is timed and logged too."""
        _log.debug("submit %d commands", len(self._commands))  # First, in case the driver never returns.
        start = time.perf_counter()
        super().submit(run)
        (run or self).wait()
        elapsed = _ms_since(start)
        timings = iter(self.timings() if self._timestamps else ())
        for command in self._commands:
            if isinstance(command, Copy):
                source, target = (span.buffer.block.role for span in command)
                _log.debug("copy %s from %s to %s memory", format_bytes(command.source.size), source, target)
            else:
                took = f"{1e6 * next(timings):.1f} us" if self._timestamps else "not timed"
                _log.debug(
                    "launch %s, grid %s, for %s: %s", command.shader, command.grid, printable(command.label), took
                )
        _log.debug("finish %d commands: %.3f ms", len(self._commands), elapsed)
