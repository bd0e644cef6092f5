"""The queue, and frames of work on it. Nothing a frame uses is reset, reused or freed until its fence has signalled."""

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence

from vkinfer.core.errors import DeviceLostError, DeviceTimeoutError
from vkinfer.gpu.memory.allocator import Buffer
from vkinfer.gpu.vulkan.api import Handle, check, create, refuse_forked_child, struct, vk

_POLL_SECONDS = 0.005
"""Waking from a blocking wait takes tens of microseconds, which only short runs notice."""
_MAX_IN_FLIGHT = 32
"""How far calls that do not wait may run ahead of the device."""
_SLICE_SECONDS = 0.1
"""Python handles Ctrl-C only between calls into the driver."""


class Queue:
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
        """Keeps each frame alive, and with it all that the frame holds, whether or not its owner still wants it."""
        self.dropped: deque[list[tuple[str, Handle]]] = deque()
        self.spare_fences: list[Handle] = []
        """A driver may need the kernel to make a fence, so frames borrow one only while they are in flight."""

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
        """A fence that guards nothing, as an array of one."""
        try:
            fences = self.spare_fences.pop()
        except IndexError:
            return vk.ffi.new("VkFence[]", [create("Fence", self.device)])
        result = vk.vkResetFences(self.device, 1, fences)
        if result:
            self.check(result, "reset a fence")
        return fences

    def wait_for(self, buffer: Buffer | None = None) -> None:
        """Wait for the frames that use `buffer`, or for all."""
        for frame in self.in_flight.copy():
            if buffer is None or buffer in frame.holds:
                frame.wait()

    def collect(self) -> None:
        """Let go of the frames that have finished, and destroy those that nobody holds."""
        self._release_finished()
        with self.lock:
            while self.dropped:
                for kind, handle in self.dropped.popleft():
                    getattr(vk, f"vkDestroy{kind}")(self.device, handle, vk.ffi.NULL)

    def _release_finished(self) -> None:
        for frame in self.in_flight.copy():
            if frame.release_if_done() == vk.VK_NOT_READY:
                break  # Nor has any later one finished.

    def make_room(self) -> None:
        """Wait for the oldest work, if much is in flight."""
        if len(self.in_flight) >= _MAX_IN_FLIGHT:
            for oldest in list(self.in_flight)[:1]:
                oldest.wait()


class Submission:
    """Submissions, a fence while they run, and the buffers that they use. With an `origin` it runs only once."""

    def __init__(self, queue: Queue, submissions: Sequence[Handle], origin: "Frame | None" = None) -> None:
        self._queue = queue
        self._origin = origin
        self._lock = threading.RLock()
        self._fences: Handle = None
        *self._leading, self._last = submissions
        self.pending = False
        self.holds: Collection[Buffer] = ()

    def submit(self) -> None:
        queue, submit = self._queue, vk.vkQueueSubmit
        with self._lock:
            if self.pending:
                self.wait()
            self._fences = queue.unsignalled_fence()
            with queue.lock:
                if self._leading:
                    self._submit_leading()
                # No call lies between marking and submitting, so Ctrl-C cannot part them.
                self.pending = True
                queue.in_flight[self] = None
                result = submit(queue.handle, 1, self._last, self._fences[0])
                if result:
                    self._fence_what_was_submitted()
                    queue.check(result, "submit work")

    def _submit_leading(self) -> None:
        try:
            for submission in self._leading:
                self._queue.check(vk.vkQueueSubmit(self._queue.handle, 1, submission, vk.ffi.NULL), "submit work")
        except BaseException:
            self._fence_what_was_submitted()
            raise

    def _fence_what_was_submitted(self) -> None:
        """Some of the frame may be running though its submission stopped short. An empty one signals after it."""
        queue = self._queue
        self.pending = True
        queue.in_flight[self] = None
        if vk.vkQueueSubmit(queue.handle, 0, vk.ffi.NULL, self._fences[0]):
            queue.lost = True

    def wait(self) -> None:
        """Return once the frame has finished. After any exception it is still in flight."""
        if not self.pending:
            return
        queue = self._queue
        queue.require_usable()
        with self._lock:
            if not self.pending:
                return
            status, device, fence, clock = vk.vkGetFenceStatus, queue.device, self._fences[0], time.perf_counter
            not_ready, start = vk.VK_NOT_READY, clock()
            result = not_ready
            if queue.poll:  # On a software device, polling would take a core from the work itself.
                stop = start + min(_POLL_SECONDS, queue.timeout)
                while (result := status(device, fence)) == not_ready and clock() < stop:
                    pass
            if result == not_ready:
                result = self._block(start + queue.timeout)
            if result:
                queue.check(result, "finish work")
            self._finish()

    def _finish(self) -> None:
        self.pending = False
        del self._queue.in_flight[self]
        self._queue.spare_fences.append(self._fences)
        if self._origin is not None:
            self.holds, self._origin = (), None

    def _block(self, deadline: float) -> int:
        queue = self._queue
        while True:
            seconds = min(_SLICE_SECONDS, max(0.0, deadline - time.perf_counter()))
            result: int = vk.vkWaitForFences(queue.device, 1, self._fences, True, int(seconds * 1e9))
            if result != vk.VK_TIMEOUT:
                return result
            if time.perf_counter() >= deadline:
                raise DeviceTimeoutError(
                    f"{queue.name} did not finish within {queue.timeout:g} s, and may still be working. "
                    "If the work really takes this long, raise VKINFER_TIMEOUT (seconds)."
                )

    def release_if_done(self) -> int | None:
        """Return the fence's status, if it was asked for."""
        try:
            queue = self._queue
            # Another thread that holds the lock is waiting for the frame, and will release it.
            if not self._lock.acquire(blocking=False) or not self.pending or queue.lost:
                return None
            status: int = vk.vkGetFenceStatus(queue.device, self._fences[0])
            if status == vk.VK_SUCCESS:
                self._finish()
            return status
        finally:
            try:  # noqa: SIM105 - Ctrl-C may strike as a lock is taken, or as any function is entered
                self._lock.release()
            except RuntimeError:
                pass


class Frame(Submission):
    """Work with a command pool of its own, and the other objects that its commands use."""

    def __init__(self, queue: Queue, submissions: int = 1) -> None:
        self._queue = queue
        self._objects: list[tuple[str, Handle]] = []
        self._pool = self.create("CommandPool", queueFamilyIndex=queue.family)
        self.command_buffers = vk.ffi.new("VkCommandBuffer[]", submissions)
        info = struct("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=submissions)
        check(vk.vkAllocateCommandBuffers(queue.device, info, self.command_buffers), "allocate command buffers")
        infos = [
            struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=self.command_buffers + index)
            for index in range(submissions)
        ]
        super().__init__(queue, infos)

    def __del__(self) -> None:
        self._queue.dropped.append(self._objects)

    def create(self, kind: str, **fields: object) -> Handle:
        """A Vulkan object that is destroyed with the frame."""
        handle = create(kind, self._queue.device, **fields)
        self._objects.append((kind, handle))
        return handle

    def reset(self) -> None:
        """Make the command buffers ready to record again, once the device has finished with them."""
        self.wait()
        self._queue.check(vk.vkResetCommandPool(self._queue.device, self._pool, 0), "reset a command pool")

    def again(self, holds: Collection[Buffer]) -> Submission:
        """Return one more run of the commands, which may overlap others if they were begun as `shared`."""
        work = Submission(self._queue, [*self._leading, self._last], self)
        work.holds = holds
        return work
