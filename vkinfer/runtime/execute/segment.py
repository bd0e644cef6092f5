"""A compiled plan together with its weights, its memory and its recorded commands."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.core.symbolic import is_symbolic
from vkinfer.gpu import Barrier, Buffer, Command, Recording
from vkinfer.runtime.errors.overflow import OverflowRecords, OverflowReporter
from vkinfer.runtime.errors.pending import FaultRecords, PendingError, raise_pending
from vkinfer.runtime.execute.binding import Earlier, Ports, bind_plan, prepare_pipelines, symbolic_sizes
from vkinfer.runtime.execute.capacity import Capacity, storage_sizes
from vkinfer.runtime.execute.context import CallState, ExecutionContext
from vkinfer.runtime.execute.results import copied_to_new_arrays, shape_in_call
from vkinfer.runtime.execute.segment_memory import SegmentMemory
from vkinfer.runtime.execute.submissions import SubmissionSplitter, float32_cost
from vkinfer.runtime.memory import host_memory
from vkinfer.runtime.memory.device_array import Borrowed, DeviceArray

_TRIM_AFTER_BYTES = 16 << 20
"""After uploading more weights than this, freed host memory is returned to the system."""
_LONGER_BUCKETS = 3


class Segment:
    """Runs a plan: copies the feeds in, submits a recording, and waits if results must be read back.

    With `repeats`, a run does the whole plan that many times. Memory is taken when a call first needs it.
    """

    def __init__(self, context: ExecutionContext, plan: Plan, ports: Ports, repeats: int | None = None) -> None:
        uploaded = context.weights.uploaded_bytes
        prepare_pipelines(context.device, plan)
        self._context, self._repeats, self._checks = context, repeats, plan.checks
        self._reporter = OverflowReporter(plan.fallback, context.overflows)
        bound = self._bound = bind_plan(context, plan, self._reporter, ports)
        self.costs = [[launch.cost for launch in group] for group in plan.barrier_groups]
        """The cost of each dispatch, by barrier group."""
        priced = [[float32_cost(launch, context.device.traits) for launch in group] for group in plan.barrier_groups]
        self.splitter = SubmissionSplitter(priced, context.device.submission_flops)
        extents = [size for port in bound.results for size in port.value.shape if is_symbolic(size)]
        sizes = [*symbolic_sizes(plan), *storage_sizes(bound), *extents, *self.splitter.symbolic_efforts]
        self.sizes = list(dict.fromkeys(sizes))
        """The symbolic sizes to which each call must give a value, besides `repeats`."""
        self.memory: SegmentMemory | None = None
        """Setting this to None frees the memory. The next run takes it again."""

        self._waits = bool(ports.results) and not ports.keep
        self._shares_feeds = ports.shares_feeds
        self._earlier = list(bound.earlier.values())
        owned = bound.results[: len(bound.results) - ports.borrowed]
        self._copied_out = [n for n, x in enumerate(owned) if ports.keep and is_symbolic(x.value.size)]
        self._borrowed = bound.results[len(owned) :]
        self._checks_first_run = bool(bound.overflow_origins)
        """Whether the plan may overflow float16, and has not yet run without doing so."""
        self._latest_sizes: Mapping[int, int] = {}
        if context.weights.uploaded_bytes - uploaded > _TRIM_AFTER_BYTES:
            host_memory.trim()

    def prepare(self, call: CallState, sizes: Mapping[int, int]) -> SegmentMemory:
        """Make sure that the memory suits a call, and record the commands unless they bind the call's own arrays."""
        memory, bound = self.memory, self._bound
        earlier = [call.buffers[name] for name in self._earlier]
        if memory is not None and memory.earlier == earlier and memory.capacity.holds(sizes):
            return memory
        capacity = Capacity(bound, sizes, memory.capacity if memory else None)
        memory = self.memory = None  # The old memory is freed first.
        is_written = bound.feeds or sizes or self._checks or bound.overflow_origins
        memory = SegmentMemory(
            self._context,
            bound,
            capacity,
            earlier,
            reads_back=self._waits,
            run_buffers=2 if is_written and not self._waits else 1,
            new_faults=self._new_faults,
        )
        if self._shares_feeds:
            memory.held.update({Earlier(index): x for index, x in memory.run_buffers[0].feeds.buffers.items()})
        if not bound.external:
            recording = self._recording_for(memory, [], [], sizes)
            if len(memory.run_buffers) == 1 and not self.splitter.symbolic_efforts:
                memory.fixed_recording = recording
        self.memory = memory
        return memory

    def run(self, call: CallState, sizes: Mapping[int, int]) -> list[Any]:
        """Return the results as new NumPy arrays, or as new device arrays, which the device may still be computing.

        `sizes` has this call's value for each of the plan's symbolic sizes.
        """
        memory, bound, device = self.memory, self._bound, self._context.device
        if memory is None or sizes or self._earlier:
            memory = self.prepare(call, sizes)
        recording = memory.fixed_recording
        new_arrays: list[DeviceArray] = []
        external: list[Buffer] = []
        if recording is None:
            memory.run_buffers.reverse()
            new_arrays = [DeviceArray.empty(device, value.dtype, value.shape) for value, _ in bound.new_arrays]
            arrays = [call.operands[index] for index in bound.operands.values()] + new_arrays
            external = [array.allocation.buffer for array in arrays]
            recording = self._recording_for(memory, arrays, external, sizes)
        buffers = memory.run_buffers[0]
        if self._shares_feeds:  # A later segment of the previous call may still be reading them.
            for buffer in buffers.feeds.buffers.values():
                device.queue.wait_for(buffer)
        buffers.feeds.write(call)
        if sizes:
            self._latest_sizes = sizes
            if bound.copied:
                memory.copied.write(call)
            recording.resize(sizes)
        if memory.held:
            call.buffers = {**call.buffers, **memory.held}
        submission = buffers.feeds.reader = recording.next_run(external)
        status = None if buffers.faults is None else buffers.faults.watch(submission)
        recording.submit(submission)
        if self._waits:
            if self._context.meanwhile:
                self._context.meanwhile()
            results = memory.results.collect(submission, sizes)
            if call.pending_errors:
                raise_pending(call.pending_errors)
                call.pending_errors = ()
            if status is not None:
                status.raise_fault()
            return results
        if status is not None:
            # Most overflows show on any input. Waiting for the first run lets the caller repeat it in float32.
            if self._checks_first_run:
                status.raise_overflow()
                self._checks_first_run = False
            call.pending_errors = [*call.pending_errors, PendingError(status, repeats=True)]
        return self._kept(memory, new_arrays, sizes) if self._copied_out or self._borrowed else new_arrays

    def _kept(self, memory: SegmentMemory, new_arrays: list[Any], sizes: Mapping[int, int]) -> list[Any]:
        """Return all results that stay on the device, given those that kernels have written to new arrays."""
        if self._copied_out:
            ports = [self._bound.results[number] for number in self._copied_out]
            values, sources = [port.value for port in ports], [memory.outputs[port.storage] for port in ports]
            copies = copied_to_new_arrays(self._context.device, values, sources, sizes)
            for number, array in zip(self._copied_out, copies, strict=True):
                new_arrays.insert(number, array)
        lent = [Borrowed(x.dtype, shape_in_call(x, sizes), memory.outputs[storage]) for x, storage in self._borrowed]
        return new_arrays + lent

    def record_alone(self, *, timestamps: bool = False) -> Recording:
        """Record the latest run's dispatches without its transfers, for timing."""
        recording = self._context.device.record(self.commands(), timestamps=timestamps)
        if self._latest_sizes:
            recording.resize(self._latest_sizes)
        return recording

    def commands(self) -> Iterator[Command]:
        """List the latest run's dispatches and their barriers. Buffers of zeros replace that run's device arrays."""
        assert self.memory is not None
        device = self._context.device
        zeros = [DeviceArray.upload(device, np.zeros(storage.nbytes, np.uint8)) for storage in self._bound.external]
        return self.splitter.arrange(self._bound.dispatches(self.memory.addresses(zeros)), self._latest_sizes)

    def _new_faults(self) -> FaultRecords | None:
        device, origins = self._context.device, self._bound.overflow_origins
        overflows = OverflowRecords(device, origins, self._reporter) if origins else None
        return FaultRecords(device, self._checks, overflows) if self._checks or origins else None

    def _recording_for(
        self, memory: SegmentMemory, arrays: Sequence[DeviceArray], buffers: Sequence[Buffer], sizes: Mapping[int, int]
    ) -> Recording:
        """Find or make the recording for a call. Its key has addresses and not buffers, so it keeps no buffer alive."""
        starts = [buffer.start + array.start for buffer, array in zip(buffers, arrays, strict=True)]
        bucket = self.splitter.bucket(sizes) if self.splitter.symbolic_efforts else 0
        key = (memory.run_buffers[0], *starts, *[buffer.block for buffer in buffers])
        recording = memory.recordings.get((bucket, key))
        # The recording of a somewhat longer call does too. Its few more submissions cost far less than a new one.
        for longer in range(1, 1 + _LONGER_BUCKETS) if recording is None and self.splitter.symbolic_efforts else ():
            recording = recording or memory.recordings.get((bucket + longer, key))
        if recording is None:
            dispatches = self.splitter.arrange(self._bound.dispatches(memory.addresses(arrays)), sizes, self._repeats)
            commands = [*memory.run_buffers[0].feeds.copies, *dispatches, Barrier(), *memory.results.copies]
            recording = self._context.device.record(commands, external=buffers)
            memory.recordings.add((bucket, key), recording)
        return recording
