"""A plan with its memory, recorded once."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from vkinfer.compiler import Plan
from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value
from vkinfer.gpu import Barrier, Buffer, Command, Copy, Device, Dispatch, Span, Split
from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Launch
from vkinfer.runtime import host_memory
from vkinfer.runtime.copying import copy_into
from vkinfer.runtime.results import Results, typed
from vkinfer.runtime.weights import Weights

SEED = -1
"""In place of a feed's index: random words, drawn for each run."""

# One submission should stay well under a desktop watchdog's half second, even on slow compute units.
_FLOPS_PER_UNIT = 2e9
_WAVES_PER_SUBMISSION = 4096
_WORTH_TRIMMING = 16 << 20


def _dispatch(launch: Launch, bindings: Sequence[Span]) -> Dispatch:
    label = ", ".join(launch.cost.origins) or launch.cost.name
    return Dispatch(label, launch.shader, launch.constants, launch.params, bindings, launch.grid)


def prepare_pipelines(device: Device, plan: Plan) -> Sequence[Future[None]]:
    """Start to build a plan's pipelines in the background."""
    return device.prepare([_dispatch(launch, ()) for launch in plan.launches], wait=False)


class Segment:
    """Runs a plan: copy the feeds in, submit, wait, copy the results out.

    `resident` has the buffers of the inputs that earlier segments left on the device. `feeds` gives the place of
    each other input among a call's arrays. `results` are the plan's first outputs, which are read back.
    """

    def __init__(
        self,
        device: Device,
        weights: Weights,
        plan: Plan,
        *,
        resident: Mapping[Value, Buffer],
        feeds: Mapping[Value, int],
        results: Sequence[Value],
    ) -> None:
        launches = plan.launches
        prepare_pipelines(device, plan)
        constants = {
            storage: None for launch in launches for storage, _, _ in launch.bindings if storage.constant is not None
        }
        uploaded = weights.uploaded_bytes
        buffers = weights.fetch(constants)
        arena = device.allocate(plan.arena_bytes)
        self.nbytes = arena.size
        """The memory that this segment alone holds."""
        self.fed: dict[int, Buffer] = {}
        self._device = device
        self._writes: list[tuple[int, Array]] = []
        uploads: list[Command] = []

        for value, storage in plan.inputs.items():
            if value in resident:
                buffers[storage] = resident[value]
                continue
            direct = device.allocate_feed(storage.nbytes)
            self.nbytes += direct.size if direct else 0
            buffer = buffers[storage] = self.fed[feeds[value]] = direct or self._allocate(storage)
            staging = direct or self._staging(buffer)
            self._writes.append((feeds[value], typed(staging.host_view(), value)))
            if staging is not buffer:
                uploads.append(Copy(Span(staging, 0, buffer.size), Span(buffer, 0, buffer.size)))
        self.outputs = [self._allocate(storage) for storage in plan.outputs]
        buffers.update(zip(plan.outputs, self.outputs, strict=True))
        self._results = Results(device, results, self.outputs)
        self.nbytes += self._results.nbytes

        def span(storage: Storage, start: int, stop: int) -> Span:
            if storage in plan.offsets:
                return Span(arena, plan.offsets[storage] + start, stop - start)
            return Span(buffers[storage], start, stop - start)

        self._waves = [
            [_dispatch(launch, [span(*b) for b in launch.bindings]) for launch in wave] for wave in plan.waves
        ]
        self.costs = [[launch.cost for launch in wave] for wave in plan.waves]
        """What each dispatch computes, wave by wave."""
        commands = [*uploads, Barrier(), *self.commands(), Barrier(), *self._results.copies]
        self._recording = device.record(commands)
        if weights.uploaded_bytes - uploaded > _WORTH_TRIMMING:
            host_memory.trim()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the results as new arrays."""
        recording = self._recording
        recording.wait()  # A run that was interrupted, or timed out, may still be reading the staging memory.
        for index, staging in self._writes:
            copy_into(staging, arrays[index] if index != SEED else np.frombuffer(os.urandom(8), staging.dtype))
        recording.submit()
        return self._results.collect(recording)

    def commands(self) -> Iterator[Command]:
        """List the dispatches and their barriers, without the transfers."""
        budget = self._device.traits.compute_units * _FLOPS_PER_UNIT
        spent = 0.0
        for number, (wave, costs) in enumerate(zip(self._waves, self.costs, strict=True)):
            flops = sum(cost.flops for cost in costs)
            spent += flops + budget / _WAVES_PER_SUBMISSION
            if number and spent > budget:
                yield Split()
                spent = flops
            elif number:
                yield Barrier()
            yield from wave

    def _allocate(self, storage: Storage) -> Buffer:
        self.nbytes += storage.nbytes
        return self._device.allocate(storage.nbytes)

    def _staging(self, buffer: Buffer) -> Buffer:
        if buffer.mapped is not None:
            return buffer
        self.nbytes += buffer.size
        return self._device.allocate_staging(buffer.size, readback=False)
