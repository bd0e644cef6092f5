"""A compiled plan together with its device memory and its recorded commands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.core.graph import Value
from vkinfer.gpu import Barrier, Buffer, Command, Recording
from vkinfer.runtime.errors.overflow import OverflowRecords, OverflowReporter
from vkinfer.runtime.errors.pending import FaultRecords, RunStatus
from vkinfer.runtime.execute.binding import OVERFLOW_RECORDS, bind_plan, prepare_pipelines
from vkinfer.runtime.execute.context import ExecutionContext
from vkinfer.runtime.execute.feeds import FeedBuffers
from vkinfer.runtime.execute.recording_cache import RecordingCache
from vkinfer.runtime.execute.results import ResultBuffers
from vkinfer.runtime.execute.submissions import SubmissionSplitter
from vkinfer.runtime.memory import host_memory
from vkinfer.runtime.memory.device_array import DeviceArray

_TRIM_AFTER_BYTES = 16 << 20
"""After uploading more weights than this, freed host memory is returned to the system."""


@dataclass(frozen=True, eq=False)
class _RunBuffers:
    """The buffers that the host writes before a run and reads after it. Only one run may use them at a time."""

    feeds: FeedBuffers
    faults: FaultRecords | None


class Segment:
    """Runs a plan: copies the feeds in, submits a recording, and waits if results must be read back.

    `earlier` has the buffers of the inputs that are on the device already, such as the results of an earlier segment.
    `feeds` gives each other input's index among a call's operands. `results` are the plan's first outputs: they are
    read back, or with `keep` become new device arrays. The last outputs are written to the operands at indices `into`.
    """

    def __init__(
        self,
        context: ExecutionContext,
        plan: Plan,
        *,
        earlier: Mapping[Value, Buffer],
        feeds: Mapping[Value, int],
        results: Sequence[Value],
        keep: bool = False,
        into: Sequence[int] = (),
    ) -> None:
        device, uploaded = context.device, context.weights.uploaded_bytes
        prepare_pipelines(device, plan)
        reporter = OverflowReporter(plan.fallback, context.overflows)
        kept, read_back = (results, ()) if keep else ((), results)
        bound = bind_plan(context, plan, reporter, earlier=earlier, feeds=feeds, kept=kept, into=into)
        self._context = context
        self._bound = bound
        self.costs = [[launch.cost for launch in group] for group in plan.barrier_groups]
        """The cost of each dispatch, by barrier group."""
        self.splitter = SubmissionSplitter(self.costs, device.submission_flops)
        self._results = ResultBuffers(device, read_back, bound.outputs)

        # A segment that reads `earlier` buffers must wait too, or the next call could overwrite them while it runs.
        self._waits = bool(bound.outputs or earlier)
        double_buffered = not self._waits and (bound.feeds or plan.checks or bound.overflow_origins)
        self._run_buffers = [self._new_run_buffers(plan, reporter) for _ in range(2 if double_buffered else 1)]
        """The first set is the latest run's. With two sets, the host fills one while the device reads the other."""
        self._checks_first_run = bool(bound.overflow_origins)
        """Whether the plan may overflow float16, and has not yet run without doing so."""
        self.status: RunStatus | None = None
        """The status of the latest run, if that run was not waited for."""
        self.nbytes = bound.nbytes + self._results.nbytes + sum(buffers.feeds.nbytes for buffers in self._run_buffers)
        """The memory that only this segment holds. Weights are shared, and do not count."""

        self._sizes: Mapping[int, int] | None = None
        self._recordings = RecordingCache()
        self._fixed_recording = None if bound.external or self.splitter.symbolic_efforts else self._record([])
        """The only recording, if every call can use the same one."""
        if context.weights.uploaded_bytes - uploaded > _TRIM_AFTER_BYTES:
            host_memory.trim()

    @property
    def outputs(self) -> Sequence[Buffer]:
        """The buffers of the outputs that are not device arrays. A later segment may read them."""
        return self._bound.outputs

    @property
    def fed(self) -> dict[int, Buffer]:
        """The buffers that hold the latest run's feeds, by operand index. A later segment may read them."""
        buffers = self._run_buffers[0].feeds.buffers
        return {index: buffers[storage] for storage, index in self._bound.feeds.values()}

    def run(self, operands: Sequence[Any], sizes: Mapping[int, int] | None = None) -> list[Any]:
        """Return the results as new NumPy arrays, or as new device arrays, which the device may still be computing.

        `sizes` has this call's value for each of the plan's symbolic sizes.
        """
        recording, self._sizes = self._fixed_recording, sizes
        new_arrays: list[DeviceArray] = []
        external: list[Buffer] = []
        if recording is None:
            self._run_buffers.reverse()
            bound, device = self._bound, self._context.device
            new_arrays = [DeviceArray.empty(device, dtype, shape) for dtype, shape in bound.new_arrays]
            arrays = [operands[index] for index in bound.external_operands] + new_arrays
            external = [array.allocation.buffer for array in arrays]
            recording = self._recording_for(arrays, external)
        buffers = self._run_buffers[0]
        buffers.feeds.write(operands, self._context.run_count)
        if sizes is not None:
            recording.resize(sizes)
        submission = buffers.feeds.reader = recording.next_run(external)
        status = None if buffers.faults is None else buffers.faults.watch(submission)
        recording.submit(submission)
        if not self._waits:
            # Most overflows show on any input. Waiting for the first run lets the caller repeat it in float32.
            if self._checks_first_run and status is not None:
                status.raise_overflow()
                self._checks_first_run = False
            self.status = status
            return new_arrays
        results = self._results.collect(submission)
        if status is not None:
            status.raise_fault()
        return new_arrays or results

    def with_timestamps(self) -> Recording:
        """Record the latest run's dispatches for timing. Buffers of zeros replace that run's device arrays."""
        device = self._context.device
        zeros = [DeviceArray.upload(device, np.zeros(storage.nbytes, np.uint8)) for storage in self._bound.external]
        recording = device.record(self.commands(zeros), timestamps=True)
        if self._sizes is not None:
            recording.resize(self._sizes)
        return recording

    def commands(self, arrays: Sequence[DeviceArray] = ()) -> Iterator[Command]:
        """List the dispatches and their barriers, without the transfers. `arrays` hold the external storages."""
        buffers = self._run_buffers[0]
        addresses = {storage: (buffer, 0) for storage, buffer in buffers.feeds.buffers.items()}
        if buffers.faults is not None:
            addresses.update(buffers.faults.addresses)
            if buffers.faults.overflows is not None:
                addresses[OVERFLOW_RECORDS] = buffers.faults.overflows.buffer, 0
        addresses.update(zip(self._bound.external, [(x.allocation.buffer, x.start) for x in arrays], strict=True))
        return self.splitter.arrange(self._bound.dispatches(addresses), self._sizes)

    def _new_run_buffers(self, plan: Plan, reporter: OverflowReporter) -> _RunBuffers:
        device, origins = self._context.device, self._bound.overflow_origins
        feeds = FeedBuffers(device, self._bound.feeds)
        overflows = OverflowRecords(device, origins, reporter) if origins else None
        return _RunBuffers(feeds, FaultRecords(device, plan.checks, overflows) if plan.checks or origins else None)

    def _recording_for(self, arrays: Sequence[DeviceArray], buffers: Sequence[Buffer]) -> Recording:
        """Find or make the recording for a call. Its key has addresses and not buffers, so it keeps no buffer alive."""
        starts = [buffer.start + array.start for buffer, array in zip(buffers, arrays, strict=True)]
        bucket = self.splitter.bucket(self._sizes) if self._sizes and self.splitter.symbolic_efforts else 0
        key = (self._run_buffers[0], bucket, *starts, *[buffer.block for buffer in buffers])
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._record(arrays)
            self._recordings.add(key, recording)
        return recording

    def _record(self, arrays: Sequence[DeviceArray]) -> Recording:
        commands = [*self._run_buffers[0].feeds.copies, *self.commands(arrays), Barrier(), *self._results.copies]
        return self._context.device.record(commands, external=[array.allocation.buffer for array in arrays])
