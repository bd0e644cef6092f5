"""An open device: memory, transfers and recordings. Any thread may use it."""

import atexit
import contextlib
import copy
import math
import mmap
import operator
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.core.errors import DeviceError, InputError, OutOfMemoryError
from vkinfer.gpu.memory.allocator import Allocator, Buffer, MemoryUse, Role
from vkinfer.gpu.memory.buffer_pool import BufferPool
from vkinfer.gpu.memory.host_import import Importer, can_import
from vkinfer.gpu.memory.stats import MemoryStats
from vkinfer.gpu.settings import positive_setting
from vkinfer.gpu.submission.commands import Command, Copy, Dispatch, Span
from vkinfer.gpu.submission.frames import Queue, Submission
from vkinfer.gpu.submission.pipelines import Pipelines
from vkinfer.gpu.submission.recording import Recording
from vkinfer.gpu.submission.transfer import Transfers
from vkinfer.gpu.submission.validation import check_copy, span_problem
from vkinfer.gpu.vulkan.api import vk
from vkinfer.gpu.vulkan.features import BINDING_GRANULE, STATISTICS, Feature, Setup, choose_setup, create_device
from vkinfer.gpu.vulkan.physical import DeviceInfo, PhysicalDevice
from vkinfer.gpu.vulkan.statistics import PipelineStatistics

_HARDWARE_TIMEOUT_SECONDS = 120.0
_MAX_POOL_BYTES = 1 << 30
_SUBMISSION_MS = 100.0
"""The target length of a submission. A watchdog may reset a device whose submission takes half a second."""
_FLOPS_PER_COMPUTE_UNIT = {"DISCRETE_GPU": 50e9, "CPU": 50e9}
_FLOPS_PER_WEAK_COMPUTE_UNIT = 5e9
"""The flops per second of one compute unit on a slow device of each type, from which a submission's length is
estimated. Software devices are slower still, but have no watchdog.
"""


@dataclass(frozen=True)
class Options:
    """Lets tests run, on any device, the code paths that other hardware takes."""

    map_storage: bool = True
    """False treats unified memory like a discrete GPU's, so that all transfers go through staging memory."""
    poll: bool | None = None
    """Whether a wait polls the fence before it blocks. By default only hardware devices poll."""
    frame_bytes: int = 8 << 20
    """The staging memory of each frame in the transfer ring: a multiple of 256."""
    features: tuple[Feature, ...] = ()


@dataclass(frozen=True)
class Check:
    """The result of one part of the self-check."""

    name: str
    passed: bool
    detail: str = ""
    """What was wrong."""
    remedy: str = ""
    """What vkinfer does about it."""
    switched_off: tuple[str, ...] = ()
    """The fields of `Traits` that it cleared. If a failure cleared none, it is worked round."""


class Device:
    """An open Vulkan device. Get one from `open_device`. It stays open until the process ends."""

    def __init__(self, physical: PhysicalDevice, info: DeviceInfo, options: Options | None = None) -> None:
        options = options or Options()
        timeout = positive_setting("VKINFER_TIMEOUT", math.inf if info.software else _HARDWARE_TIMEOUT_SECONDS)
        setup = choose_setup(physical)
        family, self.timestamp_bits = physical.compute_family() or (0, 0)
        handle = create_device(physical, setup, family, options.features)
        self.info = info
        self.identity = physical.cache_identity()
        self.offered = setup
        """What the driver claims, before any check."""
        self.setup = setup
        self.traits = setup.traits
        self.checks: tuple[Check, ...] = ()
        seconds = positive_setting("VKINFER_SUBMISSION_MS", _SUBMISSION_MS, "milliseconds") / 1e3
        self.submission_flops = (
            seconds * self.traits.compute_units * _FLOPS_PER_COMPUTE_UNIT.get(info.type, _FLOPS_PER_WEAK_COMPUTE_UNIT)
        )
        self.tick_seconds: float = physical.limits.timestampPeriod * 1e-9
        self.uniform_alignment: int = max(BINDING_GRANULE, physical.limits.minUniformBufferOffsetAlignment)
        poll = not info.software if options.poll is None else options.poll
        self.queue = Queue(handle, family, info.name, poll=poll, timeout=timeout)
        self.allocator = Allocator(physical, handle, map_storage=options.map_storage)
        self.buffer_pool = BufferPool(min(_MAX_POOL_BYTES, self.allocator.storage_heap_bytes // 8))
        self.stats = MemoryStats()
        self._importer = Importer(physical, handle, self.allocator)
        self.writes_host_memory = can_import(physical)
        self.transfers = Transfers(self.queue, self.allocator, options.frame_bytes)
        self.reports_statistics = STATISTICS in setup.features
        self.pipelines = Pipelines(self.queue, setup, self.identity)
        atexit.register(self._at_exit)

    def __repr__(self) -> str:
        return f"<Device {self.info.index}: {self.info.name}>"

    @property
    def lost(self) -> bool:
        return self.queue.lost

    @property
    def forked(self) -> bool:
        return vk.forked

    @property
    def pipelines_built(self) -> int:
        return self.pipelines.built

    def configure(self, setup: Setup) -> None:
        """Use these traits and workarounds from now on. The traits must be among those that were offered."""
        self.setup, self.traits = setup, setup.traits
        self.pipelines = self.pipelines.for_setup(setup)

    def configured(self, setup: Setup) -> "Device":
        """Return a device with other traits and workarounds, which shares this one's queue and memory."""
        other = copy.copy(self)
        other.configure(setup)
        return other

    def allocate(self, nbytes: int) -> Buffer:
        """Return device-local storage with undefined contents."""
        return self._allocate(nbytes, "storage")

    def allocate_together(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return storage for many buffers that will live equally long, in blocks that they fill."""
        order = sorted(range(len(sizes)), key=sizes.__getitem__)
        upcoming, buffers = deque(sizes[index] for index in reversed(order)), {}
        while order:
            buffers[order.pop()] = self._allocate(upcoming.popleft(), "storage", upcoming)
        return [buffers[index] for index in range(len(sizes))]

    def allocate_feed(self, nbytes: int) -> Buffer | None:
        """Return storage that the host may write through `host_view`, but not read, or None if there is none left."""
        try:
            return self._allocate(nbytes, "feed") if self.allocator.has_feeds else None
        except OutOfMemoryError:
            return None

    def allocate_in_host(self, nbytes: int) -> tuple[mmap.mmap, Buffer] | None:
        """Return ordinary host memory and a buffer over it that copies can write, or None if the driver refuses."""
        self._collect()
        return self._importer.allocate(nbytes) if self.writes_host_memory else None

    def allocate_staging(self, nbytes: int, readback: bool) -> Buffer:
        """Return mapped memory for the host to write, or with `readback` to read. Shaders can bind it too."""
        return self._allocate(nbytes, "readback" if readback else "upload")

    def memory_in_use(self) -> MemoryUse:
        """Free what is no longer needed, and count the rest. Work in flight still holds its buffers."""
        self.buffer_pool.release()
        self._collect()
        return self.allocator.trim()

    def upload(self, span: Span, data: NDArray[Any]) -> None:
        """Write an array at the start of `span`, after earlier work and before later work. `data` is not kept."""
        self._check_span(span, "upload")
        if data.dtype.hasobject:
            raise InputError("Cannot upload an array of Python objects.")
        if data.nbytes > span.size:
            raise InputError(f"Cannot upload {data.nbytes} bytes to a span of {span.size}.")
        if data.nbytes:
            self.transfers.upload(span, np.ascontiguousarray(data).reshape(-1).view(np.uint8))

    def download(self, span: Span) -> NDArray[np.uint8]:
        """Wait for earlier work on the buffer, and return a copy of the bytes."""
        self._check_span(span, "download")
        return self.transfers.download(span)

    def copy(self, copies: Sequence[Copy]) -> Submission:
        """Submit one-off copies, to run after all earlier work. No copy may read or write what another writes."""
        self.queue.require_usable()
        for command in copies:
            check_copy(command)
        return self.transfers.copy(copies)

    def prepare(self, dispatches: Iterable[Dispatch], *, wait: bool = True) -> list[Future[None]]:
        """Build pipelines ahead of `record`, from shaders and constants alone; in the background unless `wait`."""
        self.queue.require_usable()
        return self.pipelines.build([self.pipelines.find(dispatch) for dispatch in dispatches], wait=wait)

    def statistics(self, dispatches: Sequence[Dispatch]) -> list[PipelineStatistics | None]:
        """Build pipelines, and return what the driver's compiler says of each: None unless `reports_statistics`."""
        self.queue.require_usable()
        pipelines = [self.pipelines.find(dispatch) for dispatch in dispatches]
        self.pipelines.build(pipelines)
        return [pipeline.statistics for pipeline in pipelines]

    def record(
        self, commands: Iterable[Command], *, timestamps: bool = False, external: Collection[Buffer] = ()
    ) -> Recording:
        """Validate and record commands. With `timestamps` they run one at a time, and each dispatch is timed.

        The recording does not keep the `external` buffers alive. See `Recording.next_run`.
        """
        self._collect()
        return Recording(self, commands, timestamps, external)

    def synchronize(self) -> None:
        """Wait for all uploads and all submitted work."""
        self.queue.require_usable()
        self.transfers.flush()
        self.queue.wait_for()

    def _allocate(self, nbytes: int, role: Role, upcoming: Collection[int] = ()) -> Buffer:
        """Allocate a buffer. If memory is short, empty the buffer pool, wait for work in flight, and try again."""
        nbytes = operator.index(nbytes)
        self._collect()
        pool_has_buffers = bool(self.buffer_pool)
        try:
            return self.allocator.allocate(nbytes, role, spill=not pool_has_buffers, upcoming=upcoming)
        except OutOfMemoryError:
            if not pool_has_buffers and not self.queue.in_flight and self.transfers.batch is None:
                raise
        self.buffer_pool.release()
        self.synchronize()  # Some buffers may be held only by unfinished work.
        self._collect()
        return self.allocator.allocate(nbytes, role, upcoming=upcoming)

    def _collect(self) -> None:
        self.queue.require_usable()
        self.queue.collect()
        self.transfers.release_finished()

    def _check_span(self, span: Span, action: str) -> None:
        self.queue.require_usable()
        foreign = span.buffer.allocator is not self.allocator
        problem = "the buffer belongs to another device" if foreign else span_problem(span)
        if problem:
            raise InputError(f"Cannot {action}: {problem}.")

    def _at_exit(self) -> None:
        """Save the pipeline cache, and wait for the queue, since a driver that is unloaded while busy can crash.

        Nothing is destroyed, because NumPy arrays may still refer to mapped memory.
        """
        with contextlib.suppress(DeviceError):
            self.queue.require_usable()
            self.pipelines.save()
            self.queue.wait_for()
