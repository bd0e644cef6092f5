"""`InferenceSession`: an ONNX model on a device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal

from vkinfer import gpu
from vkinfer.core.errors import Error, InputError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from typing_extensions import Self

    from vkinfer.core.dtypes import Array
    from vkinfer.onnx.calls import Call
    from vkinfer.onnx.declarations import DeclaredType, NodeArg
    from vkinfer.onnx.files import Source
    from vkinfer.profiling import Profile
    from vkinfer.runtime import TracedFunction


def _describe(entries: Sequence[tuple[str, DeclaredType]]) -> list[NodeArg]:
    from vkinfer.onnx.declarations import NodeArg

    return [NodeArg.describe(*entry) for entry in entries]


class InferenceSession:
    """Runs one ONNX model on one device. Any number of threads may call `run` at once.

    `model` is a path, the bytes of a file, or an `onnx.ModelProto`. `device` is an index or part of a name from
    `vkinfer.devices()`. `precision="float16"` stores float32 tensors in half precision and uses matrix units.
    `fuse=False` gives every operation a kernel of its own, which helps to find a driver's faults.
    `profile=True` keeps a copy of the latest run's feeds, for `profile()`. `tune=True` makes the first run with new
    shapes search for faster kernels, which takes seconds; what it finds is remembered for all later sessions.
    """

    def __init__(
        self,
        model: Source,
        *,
        device: int | str | None = None,
        precision: Literal["float32", "float16"] = "float32",
        fuse: bool = True,
        profile: bool = False,
        tune: bool = False,
    ) -> None:
        if precision not in ("float32", "float16"):
            raise InputError(f'precision must be "float32" or "float16", not {precision!r}')
        # A driver takes about as long to start as a model to read. The model's faults are reported first.
        finish_opening = gpu.start_opening(device)
        # Imported only now, so that this too happens while the driver starts.
        from vkinfer.onnx import calls, feeds, loader
        from vkinfer.profiling import host_nodes
        from vkinfer.runtime import Engine, TracedFunction
        from vkinfer.runtime.tuner import TuningFunction
        from vkinfer.tensors import Tensor, resident_of

        graph = loader.load(model)
        opened = finish_opening()

        self._device = opened.info
        self._inputs = [(name, graph.types[name]) for name in graph.inputs if name not in graph.constants]
        self._outputs = [(name, graph.types[name]) for name in graph.outputs]
        self._binder = feeds.FeedBinder(graph, Tensor)
        self._tensor, self._resident_of = Tensor, resident_of
        self._regroup = calls.regroup
        self._engine = Engine(opened, precision, fuse=fuse)
        self._host_nodes = host_nodes(graph) if profile else None
        self._latest: tuple[list[Array], Call] | None = None
        kind = TuningFunction if tune else functools.partial(TracedFunction, general=True)
        self._function: TracedFunction | None = kind(self._engine, functools.partial(calls.trace, graph))

    @property
    def device(self) -> gpu.DeviceInfo:
        """The device that runs the model."""
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        """Describe the inputs that need a feed. Those with an initializer may be fed too, but are not listed."""
        return _describe(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Describe the outputs."""
        return _describe(self._outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, as_tensors: bool = False
    ) -> list[Any]:
        """Return the named outputs, or all of them for None, as new arrays.

        A sequence is a list of arrays, and an empty optional is None. The first run with given input shapes
        builds a plan, which later runs replay. Feeds may be tensors, which are read where they lie. With `as_tensors`
        the outputs stay on the device too, but for strings, and the run does not wait for them.
        """
        feeds, call = self._binder.bind(output_names, input_feed)
        tensor = self._tensor
        operands = [self._resident_of(feed) if type(feed) is tensor else feed for feed in feeds]
        outputs, layouts = self._traced(operands, call, keep=as_tensors)
        if as_tensors:
            outputs = [output if output.dtype.hasobject else tensor(output) for output in outputs]
        if self._host_nodes is not None:
            self._latest = [feed.numpy() if type(feed) is tensor else feed.copy() for feed in feeds], call
        return self._regroup(outputs, layouts)

    def profile(self) -> Profile:
        """Repeat the latest run with a timestamp around each kernel. The session needs `profile=True`."""
        from vkinfer.profiling import Profile
        from vkinfer.runtime.profile import time_kernels

        function = self._traced
        if self._host_nodes is None or self._latest is None:
            raise Error("there is nothing to profile: create the session with profile=True, and run it")
        return Profile(self._device.name, tuple(time_kernels(function, *self._latest)), self._host_nodes)

    def close(self) -> None:
        """Release the weights and plans, on the host and on the device. The session cannot run afterwards."""
        self._function = self._latest = None
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _traced(self) -> TracedFunction:
        function = self._function
        if function is None:
            raise Error("the session is closed")
        return function

    def _bind(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> tuple[list[Array], Call]:
        """Return a run's feeds on the host, for those who measure it."""
        given, call = self._binder.bind(output_names, feeds)
        return [feed.numpy() if type(feed) is self._tensor else feed for feed in given], call
