"""A plan with its memory, recorded once."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.compiler.codegen.inplace import StridedInput
from vkinfer.core.dtypes import UINT32
from vkinfer.core.graph import Value
from vkinfer.gpu import Barrier, Buffer, Command, Device, Dispatch, Recording, Span, sizes_in
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Binding, Launch
from vkinfer.runtime.errors.overflow import OverflowRecords, Overflows, record_pitch
from vkinfer.runtime.errors.pending import FaultRecords, RunStatus
from vkinfer.runtime.execute.feeds import FeedBuffers
from vkinfer.runtime.execute.results import ResultBuffers
from vkinfer.runtime.execute.submissions import SubmissionSplitter
from vkinfer.runtime.memory import host_memory
from vkinfer.runtime.memory.device_array import DeviceArray
from vkinfer.runtime.plans.engine import Engine

FIRST_RECORDINGS, MAX_RECORDINGS = 4, 64
"""For each segment. A recording holds for one choice of the residents' places in memory, and many never come back.
So there is room for another only when one that was dropped is missed."""

_WORTH_TRIMMING = 16 << 20
_RECORDS = Storage(UINT32, 0)
"""Stands for the overflow records of whichever set of feeds is recorded."""


def _placed(bindings: Sequence[Any], places: Mapping[Storage, tuple[Buffer, int]]) -> list[Any]:
    """Turn into spans those of the bindings whose storages have places."""
    return [
        Span(place[0], place[1] + item[1], item[2] - item[1]) if (place := places.get(item[0])) else item
        for item in bindings
    ]


def _dispatch(launch: Launch, bindings: Sequence[Span]) -> Dispatch:
    label = ", ".join(launch.cost.origins) or launch.cost.name
    return Dispatch(label, launch.shader, launch.constants, launch.params, bindings, launch.grid)


def prepare_pipelines(device: Device, plan: Plan) -> Sequence[Future[None]]:
    """Start to build a plan's pipelines in the background."""
    return device.prepare([_dispatch(launch, ()) for launch in plan.launches], wait=False)


def varying_sizes(plan: Plan) -> list[int]:
    """List the sizes that a plan's launches need the values of."""
    distinct = {id(launch.params): launch for launch in plan.launches}.values()
    return list(dict.fromkeys(size for launch in distinct for size in sizes_in(_dispatch(launch, ()))))


class Segment:
    """Runs a plan: copy the feeds in, submit, wait, copy the results out.

    `earlier` has the buffers of the inputs that earlier segments left on the device. `feeds` gives the place of
    each other input among a call's operands. `results` are the plan's first outputs, which are read back, or with
    `keep` become new residents. Its last outputs are written to the operands at the places `into`.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        *,
        earlier: Mapping[Value, Buffer],
        feeds: Mapping[Value, int],
        results: Sequence[Value],
        keep: bool = False,
        into: Sequence[int] = (),
    ) -> None:
        device, weights, overflows = engine.device, engine.weights, Overflows(plan.widened, engine.overflows)
        prepare_pipelines(device, plan)
        constants = {
            b.storage: None for launch in plan.launches for b in launch.bindings if b.storage.constant is not None
        }
        uploaded = weights.uploaded_bytes
        buffers = weights.fetch(constants)
        if len(buffers) < len(constants):
            raise overflows.in_weights(plan.launches, [storage for storage in constants if storage not in buffers])
        arena = device.allocate(plan.arena_bytes)
        self._device, self._runs = device, engine.runs
        self.costs = [[launch.cost for launch in barrier_group] for barrier_group in plan.barrier_groups]
        """What each dispatch computes, wave by wave."""
        self.splitter = SubmissionSplitter(self.costs, device.submission_flops)

        buffers.update({storage: earlier[value] for value, storage in plan.inputs.items() if value in earlier})
        given = {value: (storage, feeds[value]) for value, storage in plan.inputs.items() if value not in earlier}
        fed = {value: entry for value, entry in given.items() if not isinstance(value, StridedInput)}
        bound = dict(entry for value, entry in given.items() if value not in fed)
        own = len(plan.outputs) - len(into)
        bound.update(zip(plan.outputs[own:], into, strict=True))
        self._made = [(value.dtype, value.shape) for value in results] if keep else []
        self._operands = list(bound.values())
        self._external = [*bound, *plan.outputs[: len(self._made)]]
        """The storages that lie in residents: a call's operands, and then its new results."""

        self.outputs = [device.allocate(storage.nbytes) for storage in plan.outputs[len(self._made) : own]]
        buffers.update(zip(plan.outputs[len(self._made) : own], self.outputs, strict=True))
        places = {storage: (buffer, 0) for storage, buffer in buffers.items()}
        places.update({storage: (arena, offset) for storage, offset in plan.offsets.items()})
        # The plan is not kept, since its constants hold host memory.
        watched = [launch.cost.origins for launch in plan.launches if launch.may_overflow]
        pitch = record_pitch(device)
        records = (Binding(_RECORDS, start, start + pitch) for start in range(0, len(watched) * pitch, pitch))
        self._barrier_groups = [
            [
                _dispatch(x, _placed([*x.bindings, next(records)] if x.may_overflow else x.bindings, places))
                for x in barrier_group
            ]
            for barrier_group in plan.barrier_groups
        ]
        self._results = ResultBuffers(device, [] if keep else results, self.outputs)
        # An earlier segment's next run would overwrite its feeds while this one still reads them.
        self._waits = bool(self.outputs or earlier)
        # With two sets, the host fills one while the device reads the other.
        reports = bool(plan.checks or watched)
        self._feed_buffer_sets = [
            FeedBuffers(device, fed) for _ in range(2 if (fed or reports) and not self._waits else 1)
        ]
        self._faults = {
            feed_buffers: FaultRecords(
                device, plan.checks, OverflowRecords(device, watched, overflows) if watched else None
            )
            for feed_buffers in (self._feed_buffer_sets if reports else ())
        }
        self._untried = bool(watched)
        """Whether it may overflow, and has yet to run without doing so."""
        self.status: RunStatus | None = None
        """On the latest run, if that did not wait."""
        self.fed = {index: self._feed_buffer_sets[0].buffers[storage] for storage, index in fed.values()}
        self.nbytes = arena.size + self._results.nbytes + sum(buffer.size for buffer in self.outputs)
        """The memory that this segment alone holds."""
        self.nbytes += sum(feed_buffers.nbytes for feed_buffers in self._feed_buffer_sets)
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._room = FIRST_RECORDINGS
        self._dropped: deque[int] = deque(maxlen=MAX_RECORDINGS)
        self._sizes: Mapping[int, int] | None = None
        self._recording = None if self._external or self.splitter.varying else self._record([])
        if weights.uploaded_bytes - uploaded > _WORTH_TRIMMING:
            host_memory.trim()

    def run(self, operands: Sequence[Any], sizes: Mapping[int, int] | None = None) -> list[Any]:
        """Return the results as new arrays, or as new residents, which the device may still be computing.

        `sizes` has this call's value for each of the plan's sizes that vary.
        """
        recording, self._sizes = self._recording, sizes
        made: list[DeviceArray] = []
        external: list[Buffer] = []
        if recording is None:
            self._feed_buffer_sets.reverse()
            made = [DeviceArray.empty(self._device, dtype, shape) for dtype, shape in self._made]
            device_arrays = [operands[place] for place in self._operands] + made
            external = [device_array.allocation.buffer for device_array in device_arrays]
            recording = self._recording_for(device_arrays, external)
        feed_buffers = self._feed_buffer_sets[0]
        feed_buffers.write(operands, self._runs.count)
        if sizes is not None:
            recording.resize(sizes)
        work = feed_buffers.reader = recording.next_run(external)
        status = self._faults[feed_buffers].watch(work) if self._faults else None
        recording.submit(work)
        if not self._waits:
            # Most overflows show on any input. Waiting for the first run lets the caller repeat it.
            if self._untried and status is not None:
                status.require_no_overflow()
                self._untried = False
            self.status = status
            return made
        arrays = self._results.collect(work)
        if status is not None:
            status.require_clean()
        return made or arrays

    def with_timestamps(self) -> Recording:
        """Record the latest run's dispatches to be timed. Zeros stand in for the residents."""
        zeros = [DeviceArray.upload(self._device, np.zeros(storage.nbytes, np.uint8)) for storage in self._external]
        recording = self._device.record(self.commands(zeros), timestamps=True)
        if self._sizes is not None:
            recording.resize(self._sizes)
        return recording

    def commands(self, device_arrays: Sequence[DeviceArray] = ()) -> Iterator[Command]:
        """List the dispatches and their barriers, without the transfers."""
        places = {storage: (buffer, 0) for storage, buffer in self._feed_buffer_sets[0].buffers.items()}
        if self._faults:
            faults = self._faults[self._feed_buffer_sets[0]]
            places.update(faults.places)
            if faults.overflows is not None:
                places[_RECORDS] = faults.overflows.buffer, 0
        places.update(zip(self._external, [(r.allocation.buffer, r.start) for r in device_arrays], strict=True))
        barrier_groups = (
            [x._replace(bindings=_placed(x.bindings, places)) for x in barrier_group]
            for barrier_group in self._barrier_groups
        )
        return self.splitter.arrange(barrier_groups, self._sizes)

    def _recording_for(self, device_arrays: Sequence[DeviceArray], buffers: Sequence[Buffer]) -> Recording:
        """Recordings are known by places and not by buffers, so that none keeps a buffer alive."""
        starts = [
            buffer.start + device_array.start for buffer, device_array in zip(buffers, device_arrays, strict=True)
        ]
        level = self.splitter.level(self._sizes) if self._sizes and self.splitter.varying else 0
        key = (self._feed_buffer_sets[0], level, *starts, *[buffer.block for buffer in buffers])
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._recordings[key] = self._record(device_arrays)
            self._room = min(self._room + (hash(key) in self._dropped), MAX_RECORDINGS)
            if len(self._recordings) > self._room:
                self._dropped.append(hash(self._recordings.popitem(last=False)[0]))
        else:
            self._recordings.move_to_end(key)
        return recording

    def _record(self, device_arrays: Sequence[DeviceArray]) -> Recording:
        commands = [*self._feed_buffer_sets[0].copies, *self.commands(device_arrays), Barrier(), *self._results.copies]
        return self._device.record(
            commands, external=[device_array.allocation.buffer for device_array in device_arrays]
        )
