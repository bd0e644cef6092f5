"""Times the launches of a small plan as they would run inside a model: activations in the cache, and weights not."""

import math
import time
from collections.abc import Sequence
from itertools import chain

import numpy as np

from vkinfer.compiler.plan import Plan
from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.gpu import Barrier, Command, Copy, Device, Dispatch, Span
from vkinfer.kernels.base.storage import Storage

_NOISE_BYTES = 3 << 27
_FLUSH_BYTES = 1 << 26
_REPEATS = 8


class Bench:
    """Runs plans on random numbers, whatever their inputs and weights are."""

    def __init__(self, device: Device) -> None:
        self.device = device
        noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
        self._noise = {size: device.allocate(_NOISE_BYTES) for size in (2, 4)}
        for size, buffer in self._noise.items():
            device.upload(Span(buffer, 0, _NOISE_BYTES), np.resize(noise.astype(f"f{size}"), _NOISE_BYTES // size))
        self._scratch = device.allocate(_NOISE_BYTES)
        self._flush = Copy(*(Span(device.allocate(_FLUSH_BYTES), 0, _FLUSH_BYTES) for _ in range(2)))

    def prepare(self, plans: Sequence[Plan]) -> None:
        """Build all pipelines at once, and bring the device's clocks up."""
        self.device.prepare(chain.from_iterable(self._dispatches(plan, 0) for plan in plans))
        deadline = time.perf_counter() + 0.3
        while time.perf_counter() < deadline:
            self.microseconds(plans[0])

    def microseconds(self, plan: Plan) -> float:
        """Return what one more run adds to a submission, with a barrier after each dispatch."""
        commands: list[Command] = [self._flush, Barrier()]
        recordings = []
        for repeat in range(1 + _REPEATS):
            commands += [command for dispatch in self._dispatches(plan, repeat) for command in (dispatch, Barrier())]
            if repeat in (0, _REPEATS):
                recordings.append(self.device.record(commands))
        least = [math.inf, math.inf]
        for which in (0, 1) * 4:
            start = time.perf_counter()
            recordings[which].run()
            least[which] = min(least[which], time.perf_counter() - start)
        return 1e6 * (least[1] - least[0]) / _REPEATS

    def _dispatches(self, plan: Plan, repeat: int) -> list[Dispatch]:
        """Each repeat finds its weights somewhere else."""
        written = {launch.bindings[0].storage for launch in plan.launches}
        homes: dict[Storage, Span] = {}
        ends = dict.fromkeys([self._scratch, *self._noise.values()], 0)
        for storage in dict.fromkeys(binding.storage for launch in plan.launches for binding in launch.bindings):
            buffer = self._scratch if storage in written else self._noise[storage.stored_dtype.itemsize]
            size = round_up(storage.nbytes, ALIGNMENT)
            copies = 1 if storage.constant is None else max(min(1 + _REPEATS, _NOISE_BYTES // 2 // size), 1)
            homes[storage] = Span(buffer, ends[buffer] + repeat % copies * size, size)
            ends[buffer] += copies * size
        return [
            Dispatch(
                launch.cost.name,
                launch.shader,
                launch.constants,
                launch.params,
                [Span(homes[s].buffer, homes[s].offset + start, stop - start) for s, start, stop in launch.bindings],
                launch.grid,
            )
            for launch in plan.launches
        ]
