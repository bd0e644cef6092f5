"""The device's queue, the submissions on it, and the frames that own their command buffers.

Nothing that a submission uses is reset, reused or freed until its fence has signalled.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence

from vkinfer.core.errors import DeviceLostError, DeviceTimeoutError
from vkinfer.gpu.memory.allocator import Buffer
from vkinfer.gpu.vulkan.api import Handle, check, create, refuse_forked_child, struct, vk

_POLL_SECONDS, _LEAD_SECONDS = 0.0008, 0.0015
"""Waking up from a blocking wait can take 0.2 ms, and polling keeps a core busy. So a wait polls for at most
`_POLL_SECONDS`, and then blocks. If the same commands took longer than that last time, it blocks at once: until
`_LEAD_SECONDS` before they are due if their time is steady, and otherwise until they have finished. The lead allows for
a driver that rounds a timeout up to whole milliseconds.
"""
_STEADY, _WAKING_SECONDS = 0.03, 0.0003
"""The time is steady if the last two differ by less than this part, plus what waking up may have added to one."""
_MAX_IN_FLIGHT = 32
"""How many asynchronous runs the host may be ahead of the device."""
_RECENT_SECONDS = 2.0
_SLICE_SECONDS = 0.1
"""The longest blocking wait, since Python handles Ctrl-C only between calls into the driver."""


class Queue:
    """A Vulkan queue, with the submissions that are in flight on it."""

    def __init__(self, device: Handle, family: int, name: str, *, poll: bool, timeout: float) -> None:
        handle = vk.ffi.new("VkQueue*")
        vk.vkGetDeviceQueue(device, family, 0, handle)
        self.handle = handle[0]
        self.device = device
        self.family = family
        self.name = name
        self.poll = poll
        self.timeout = timeout
        self.lost = False
        self.lock = threading.Lock()
        self.in_flight: dict[Submission, None] = {}
        """An ordered set. It keeps each submission and its buffers alive, even if the submitter has dropped them."""
        self.dropped: deque[list[tuple[str, Handle]]] = deque()
        """The Vulkan objects of frames and pipelines that were garbage collected. `collect` destroys them."""
        self.fence_pool: list[Handle] = []
        """Creating a fence may need a system call, so submissions take one from here only while they are in flight."""

    def require_usable(self) -> None:
        if vk.forked:
            refuse_forked_child()
        if self.lost:
            raise DeviceLostError(f"{self.name} was lost earlier. Create a new session to open it again.")

    def check(self, result: int, action: str) -> None:
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.lost = True
        check(result, f"{action} on {self.name}")

    def unsignalled_fence(self) -> Handle:
        """Return an unused fence, as an array of one."""
        try:
            fences = self.fence_pool.pop()
        except IndexError:
            return vk.ffi.new("VkFence[]", [create("Fence", self.device)])
        result = vk.vkResetFences(self.device, 1, fences)
        if result:
            self.check(result, "reset a fence")
        return fences

    def wait_for(self, buffer: Buffer | None = None) -> None:
        """Wait for the submissions that use `buffer`, or for all of them."""
        for submission in self.in_flight.copy():
            if buffer is None or buffer in submission.holds:
                submission.wait()

    def collect(self) -> None:
        """Release the submissions that have finished, and destroy the Vulkan objects that were dropped."""
        self._release_finished()
        with self.lock:
            while self.dropped:
                for kind, handle in self.dropped.popleft():
                    getattr(vk, f"vkDestroy{kind}")(self.device, handle, vk.ffi.NULL)

    def _release_finished(self) -> None:
        for submission in self.in_flight.copy():
            if submission.release_if_done() == vk.VK_NOT_READY:
                break  # Submissions finish in order, so no later one has finished either.

    def seems_busy(self) -> bool:
        """Tell whether there is recent work in flight, without calling the driver.

        A submission that nobody waits for stays in `in_flight` long after it has finished, so old ones do not count.
        """
        since = time.perf_counter() - _RECENT_SECONDS
        return any(submission._started > since for submission in self.in_flight.copy())

    def limit_in_flight(self) -> None:
        """Wait for the oldest submission, if `_MAX_IN_FLIGHT` are in flight."""
        if len(self.in_flight) >= _MAX_IN_FLIGHT:
            for oldest in list(self.in_flight)[:1]:
                oldest.wait()


class Submission:
    """One or more calls of vkQueueSubmit, with a fence on the last, and the buffers that their commands use.

    If it has an `origin`, it runs that frame's command buffers once, and then releases the frame and the buffers.
    """

    _started = 0.0
    _durations = (0.0, 0.0)
    """The seconds from submission to completion of the latest two runs that were waited for."""

    def __init__(self, queue: Queue, submit_infos: Sequence[Handle], origin: "Frame | None" = None) -> None:
        self._queue = queue
        self._origin = origin
        self._lock = threading.RLock()
        self._fences: Handle = None
        *self._leading, self._last = submit_infos
        self.pending = False
        self.holds: Collection[Buffer] = ()
        """The buffers that must stay alive while the commands run."""

    def submit(self) -> None:
        queue, submit = self._queue, vk.vkQueueSubmit
        with self._lock:
            if self.pending:
                self.wait()
            self._fences, self._started = queue.unsignalled_fence(), time.perf_counter()
            with queue.lock:
                if self._leading:
                    self._submit_leading()
                # There is no call between marking and submitting, so Ctrl-C cannot separate the two.
                self.pending = True
                queue.in_flight[self] = None
                result = submit(queue.handle, 1, self._last, self._fences[0])
                if result:
                    self._fence_what_was_submitted()
                    queue.check(result, "submit work")

    def _submit_leading(self) -> None:
        try:
            for info in self._leading:
                self._queue.check(vk.vkQueueSubmit(self._queue.handle, 1, info, vk.ffi.NULL), "submit work")
        except BaseException:
            self._fence_what_was_submitted()
            raise

    def _fence_what_was_submitted(self) -> None:
        """After a failure part of the work may be running. Submit the fence alone, which signals after that part."""
        queue = self._queue
        self.pending = True
        queue.in_flight[self] = None
        if vk.vkQueueSubmit(queue.handle, 0, vk.ffi.NULL, self._fences[0]):
            queue.lost = True

    def wait(self) -> None:
        """Return once the commands have finished. After any exception, the submission still counts as in flight."""
        if not self.pending:
            return
        queue = self._queue
        queue.require_usable()
        with self._lock:
            if not self.pending:
                return
            status, device, fence, clock = vk.vkGetFenceStatus, queue.device, self._fences[0], time.perf_counter
            not_ready, result = vk.VK_NOT_READY, status(device, fence)
            if result == not_ready:
                timed, start = self._origin or self, clock()
                (latest, before), deadline = timed._durations, start + queue.timeout
                polls = queue.poll  # On a software device, polling would take a core from the work itself.
                due = self._started + latest
                if polls and due - start > _POLL_SECONDS:
                    is_steady = abs(latest - before) < _STEADY * latest + _WAKING_SECONDS
                    polls = is_steady and self._block(min(due - _LEAD_SECONDS, deadline)) == vk.VK_TIMEOUT
                if polls:
                    stop = min(max(start, due) + _POLL_SECONDS, deadline)
                    while (result := status(device, fence)) == not_ready and clock() < stop:
                        pass
                if result == not_ready and (result := self._block(deadline)) == vk.VK_TIMEOUT:
                    raise DeviceTimeoutError(
                        f"{queue.name} did not finish within {queue.timeout:g} s, and may still be working. "
                        "If the work really takes this long, raise VKINFER_TIMEOUT (seconds)."
                    )
                timed._durations = clock() - self._started, latest
            if result:
                queue.check(result, "finish work")
            self._finish()

    def _finish(self) -> None:
        self.pending = False
        del self._queue.in_flight[self]
        self._queue.fence_pool.append(self._fences)
        if self._origin is not None:
            self.holds, self._origin = (), None

    def _block(self, deadline: float) -> int:
        while True:
            seconds = min(_SLICE_SECONDS, max(0.0, deadline - time.perf_counter()))
            result: int = vk.vkWaitForFences(self._queue.device, 1, self._fences, True, int(seconds * 1e9))
            if result != vk.VK_TIMEOUT or time.perf_counter() >= deadline:
                return result

    def release_if_done(self) -> int | None:
        """Release the submission if its fence has signalled, without waiting. Return the fence's status, if queried."""
        try:
            queue = self._queue
            # If another thread holds the lock, it is waiting for this submission and will release it.
            if not self._lock.acquire(blocking=False) or not self.pending or queue.lost:
                return None
            status: int = vk.vkGetFenceStatus(queue.device, self._fences[0])
            if status == vk.VK_SUCCESS:
                self._finish()
            return status
        finally:
            try:  # noqa: SIM105 - Ctrl-C can arrive just after `acquire`, or on entering `suppress`
                self._lock.release()
            except RuntimeError:
                pass


def _submit_info(command_buffers: list[Handle]) -> Handle:
    return struct("VkSubmitInfo", commandBufferCount=len(command_buffers), pCommandBuffers=command_buffers)


class Frame(Submission):
    """A reusable submission that owns a command pool, command buffers and the Vulkan objects that they use."""

    def __init__(self, queue: Queue, command_buffers: int = 1) -> None:
        self._queue = queue
        self._objects: list[tuple[str, Handle]] = []
        self.pipelines: Collection[object] = ()
        """The pipelines that the commands bind, which live as long as something refers to them."""
        self._pool = self.create("CommandPool", queueFamilyIndex=queue.family)
        self.command_buffers = vk.ffi.new("VkCommandBuffer[]", command_buffers)
        info = struct("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=command_buffers)
        check(vk.vkAllocateCommandBuffers(queue.device, info, self.command_buffers), "allocate command buffers")
        super().__init__(queue, [_submit_info(list(self.command_buffers))])

    def __del__(self) -> None:
        self._queue.dropped.append(self._objects)

    def create(self, kind: str, **fields: object) -> Handle:
        """Create a Vulkan object that is destroyed with the frame."""
        handle = create(kind, self._queue.device, **fields)
        self._objects.append((kind, handle))
        return handle

    def arrange(self, submissions: Sequence[list[Handle]]) -> None:
        """Set the command buffers of each call of vkQueueSubmit in later runs. At first, one call submits them all."""
        *self._leading, self._last = map(_submit_info, submissions)

    def reset(self) -> None:
        """Make the command buffers ready to record again, once the device has finished with them."""
        self.wait()
        self._queue.check(vk.vkResetCommandPool(self._queue.device, self._pool, 0), "reset a command pool")

    def new_submission(self, holds: Collection[Buffer]) -> Submission:
        """Return a one-off submission of the command buffers. It may overlap others if they were begun as `shared`."""
        submission = Submission(self._queue, [*self._leading, self._last], self)
        submission.holds = holds
        return submission
