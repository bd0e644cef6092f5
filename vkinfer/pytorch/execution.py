"""Runs a program, with plans for each set of weights that it is called with."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from vkinfer import gpu
from vkinfer.core.arguments import Precision
from vkinfer.core.dtypes import Array
from vkinfer.core.errors import Error
from vkinfer.core.graph import Value
from vkinfer.pytorch.arrays import array_of
from vkinfer.pytorch.program import Program
from vkinfer.pytorch.storages import address_of
from vkinfer.pytorch.weights import Watch
from vkinfer.runtime import Engine, TracedFunction
from vkinfer.runtime.memory.weights import Weights

_weights_on = functools.cache(Weights)
"""All graphs share their uploads. PyTorch makes several of one model, such as one more once a size has changed."""


class _Instance:
    """The plans for one set of weights. The arguments at `held` are constants, and those at `fed` are copied in."""

    def __init__(self, program: Program, engine: Engine, held: Sequence[int], watch: Watch) -> None:
        self.held, self.watch = held, watch
        self.fed = [position for position, name in enumerate(program.inputs) if name and position not in held]
        self.lifelines: list[object] = []
        names = [str(program.inputs[position]) for position in (*held, *self.fed)]
        constants, has_float64 = watch.values, engine.device.traits.float64

        def trace(inputs: list[Value], _: None) -> tuple[list[Value], None]:
            given = dict(zip(names, [*constants, *inputs], strict=True))
            return program.trace(given, has_float64=has_float64), None

        self.function = TracedFunction(engine, trace, symbolic=True)

    def is_current(self, arguments: Sequence[Any]) -> bool:
        return self.watch.is_quiet([arguments[n] for n in self.held])

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        fed = [arguments[n] for n in self.fed]
        return self.function([array_of(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in fed])[0]

    def run_if_current(self, arguments: Sequence[Any]) -> list[Array] | None:
        """Check the weights while the device computes. If they have changed, drop the results, or the error."""
        engine = self.function.engine
        verdict: list[bool] = []

        def is_current() -> bool:
            if not verdict:
                verdict.append(self.is_current(arguments))
            return verdict[0]

        with engine.lock:
            engine.context.meanwhile = is_current
            try:
                results = self.run(arguments)
            except Error:
                if is_current():
                    raise
                return None
            finally:
                engine.context.meanwhile = None
        return results if is_current() else None


class CompiledGraph:
    """The function that AOTAutograd calls. `weights` are the positions of the arguments that belong to a module.

    PyTorch calls one graph for all instances of a class, so the parameters' addresses choose the plans.
    """

    _boxed_call = True

    def __init__(
        self,
        program: Program,
        assemble: Callable[[Sequence[Any], Sequence[Array]], list[Any]],
        weights: Collection[int],
        device: gpu.Device,
        precision: Precision,
    ) -> None:
        self._program, self._assemble, self._device, self._precision = program, assemble, device, precision
        self._weights = [position for position in sorted(weights) if program.inputs[position]]
        self._parameters: list[int] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._latest: tuple[int, ...] = ()
        self._is_steady = False
        """Whether the latest call had the weights of the one before it, as the next one then probably has."""

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if not self._program.outputs:
            return self._assemble(arguments, ())
        instance = self._instances.get(self._latest)
        if instance and self._is_steady and (results := instance.run_if_current(arguments)) is not None:
            return self._assemble(arguments, results)
        self._is_steady = instance is not None and instance.is_current(arguments)
        if instance is None or not self._is_steady:
            if self._parameters is None:
                self._parameters = [n for n in self._weights if isinstance(arguments[n], torch.nn.Parameter)]
            key = self._latest = tuple([address_of(arguments[n]) for n in self._parameters])
            instance = previous = self._instances.get(key)
            if instance is None or not instance.is_current(arguments):
                # `previous` keeps the weights that have not changed on the device, until the new plan holds them.
                instance = self._instances[key] = self._renewed(previous, key, arguments)
        return self._assemble(arguments, instance.run(arguments))

    def _renewed(self, previous: _Instance | None, key: tuple[int, ...], arguments: Sequence[Any]) -> _Instance:
        assert self._parameters is not None
        held = self._weights if previous is None else previous.held
        watch = Watch([arguments[n] for n in held])
        if previous is not None:
            changed = {
                n for n, old, new in zip(held, previous.watch.values, watch.values, strict=True) if old is not new
            }
            if not changed:
                previous.watch = watch
                return previous
            if changed.isdisjoint(self._parameters):
                # Buffers that change by themselves are the module's state. Feeding them is cheaper than new plans.
                held = [n for n in held if n not in changed]
                watch = Watch([arguments[n] for n in held])
        engine = Engine(self._device, self._precision, weights=_weights_on(self._device))
        instance, instances = _Instance(self._program, engine, held, watch), self._instances
        storages = [arguments[n].untyped_storage() for n in self._parameters]
        instance.lifelines += [weakref.ref(storage, lambda _: instances.pop(key, None)) for storage in storages]
        return instance
