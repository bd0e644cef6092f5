"""Uploads and downloads: direct where memory is mapped, otherwise through a ring of staging frames."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.gpu.memory.allocator import Allocator, Buffer
from vkinfer.gpu.submission import encoder
from vkinfer.gpu.submission.commands import Barrier, Copy, Span
from vkinfer.gpu.submission.frames import Frame, Queue

RING_FRAMES = 3


@dataclass(eq=False)
class _Slot:
    """A frame of the ring, with its part of the staging buffer."""

    frame: Frame
    staging: Span
    host: NDArray[np.uint8]


@dataclass(eq=False)
class _Batch:
    """Copies through one slot that are not yet submitted."""

    slot: _Slot
    used: int = 0
    commands: list[Copy | Barrier] = field(default_factory=list)
    written: dict[Buffer, tuple[int, int]] = field(default_factory=dict)
    """For each buffer, the smallest byte range that covers all writes since the last barrier."""

    def add_upload(self, target: Span, data: NDArray[np.uint8]) -> None:
        position = self.used
        self.slot.host[position : position + target.size] = data
        self.used = round_up(position + target.size, ALIGNMENT)
        start, end = target.offset, target.offset + target.size
        low, high = self.written.get(target.buffer, (start, start))
        if start < high and low < end:  # The later upload must win.
            self.commands.append(Barrier())
            self.written.clear()
        self.written[target.buffer] = min(low, start), max(high, end)
        staging = self.slot.staging
        self.commands.append(Copy(Span(staging.buffer, staging.offset + position, target.size), target))


class Transfers:
    """A device's uploads, downloads and one-off copies. Staged uploads are batched until the next submission."""

    def __init__(self, queue: Queue, allocator: Allocator, frame_bytes: int) -> None:
        self._queue = queue
        self._allocator = allocator
        self._frame_bytes = frame_bytes
        self._lock = threading.RLock()
        self._ring: deque[_Slot] = deque()
        self._copiers: deque[Frame] = deque()
        self.batch: _Batch | None = None
        """While this is set, `flush` must come before any other submission."""

    def upload(self, span: Span, data: NDArray[np.uint8]) -> None:
        host = span.buffer.host_view()
        if host is not None:
            self._queue.wait_for(span.buffer)
            host[span.offset : span.offset + data.size] = data
            return
        with self._lock:
            done = 0
            while done < data.size:
                if self.batch is None:
                    self.batch = _Batch(self._next_slot())
                size = min(data.size - done, self._frame_bytes - self.batch.used)
                if size:
                    self.batch.add_upload(Span(span.buffer, span.offset + done, size), data[done : done + size])
                done += size
                if self.batch.used == self._frame_bytes:
                    self.flush()

    def download(self, span: Span) -> NDArray[np.uint8]:
        mapped = span.buffer.mapped
        if mapped is not None:
            self._queue.wait_for(span.buffer)
            return mapped[span.offset : span.offset + span.size].copy()
        result = np.empty(span.size, np.uint8)
        arriving: deque[tuple[_Slot, NDArray[np.uint8]]] = deque()

        def receive() -> None:
            slot, part = arriving.popleft()
            slot.frame.wait()
            slot.frame.holds = ()
            part[:] = slot.host[: part.size]

        with self._lock:
            self.flush()
            for done in range(0, span.size, self._frame_bytes):
                if len(arriving) == RING_FRAMES:
                    receive()
                slot, part = self._next_slot(), result[done : done + self._frame_bytes]
                source = Span(span.buffer, span.offset + done, part.size)
                self._submit(slot.frame, [Copy(source, slot.staging._replace(size=part.size))])
                arriving.append((slot, part))
            while arriving:
                receive()
        return result

    def copy(self, copies: Sequence[Copy]) -> Frame:
        with self._lock:
            self.flush()
            frame = self._copiers.popleft() if len(self._copiers) == RING_FRAMES else Frame(self._queue)
            self._copiers.append(frame)
            self._submit(frame, copies)
        return frame

    def flush(self) -> None:
        with self._lock:
            if self.batch is not None:
                self._submit(self.batch.slot.frame, self.batch.commands)
                # Cleared last: a thread that sees no batch may submit at once, and must come after these copies.
                self.batch = None

    def release_finished(self) -> None:
        """Drop the references to the buffers that finished frames copied to or from."""
        try:
            if self._lock.acquire(blocking=False):
                for frame in (*self._copiers, *(slot.frame for slot in self._ring)):
                    if not frame.pending:
                        frame.holds = ()
        finally:
            try:  # noqa: SIM105 - as in Submission.release_if_done
                self._lock.release()
            except RuntimeError:
                pass

    def _next_slot(self) -> _Slot:
        """Return the least recently used slot, once the device has finished with it."""
        if not self._ring:
            size = self._frame_bytes
            staging = self._allocator.allocate(RING_FRAMES * size, "readback")
            host = staging.mapped
            assert host is not None
            starts = range(0, staging.size, size)
            self._ring = deque(_Slot(Frame(self._queue), Span(staging, s, size), host[s : s + size]) for s in starts)
        slot = self._ring[0]
        slot.frame.wait()
        self._ring.rotate(-1)
        return slot

    def _submit(self, frame: Frame, commands: Sequence[Copy | Barrier]) -> None:
        frame.reset()
        frame.holds = {span.buffer for command in commands if isinstance(command, Copy) for span in command}
        command_buffer = frame.command_buffers[0]
        encoder.begin(command_buffer)
        for command in commands:
            if isinstance(command, Copy):
                encoder.copy(command_buffer, command)
            else:
                encoder.barrier(command_buffer, "everything")
        encoder.end(command_buffer)
        frame.submit()
