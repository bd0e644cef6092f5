"""`InferenceSession`: an ONNX model on a device."""

from __future__ import annotations

import functools
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn

from vkinfer import gpu
from vkinfer.core.arguments import Precision, check_precision
from vkinfer.core.errors import Error, KindError, PrecisionError
from vkinfer.dropin.methods import OnnxRuntimeMethods
from vkinfer.dropin.model import save_model
from vkinfer.dropin.options import RunOptions, SessionOptions, stoppable_by
from vkinfer.dropin.providers import ProviderOptions, Providers, requested_device
from vkinfer.dropin.values import unwrapped

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Mapping, Sequence

    from typing_extensions import Self

    from vkinfer.core.dtypes import Array
    from vkinfer.onnx.calls import Call
    from vkinfer.onnx.declarations import DeclaredType, NodeArg
    from vkinfer.onnx.files import Source
    from vkinfer.profiling import Profile
    from vkinfer.runtime import TracedFunction
    from vkinfer.runtime.background import Launch
    from vkinfer.runtime.profile import KernelTime


def _describe(entries: Sequence[tuple[str, DeclaredType]]) -> list[NodeArg]:
    from vkinfer.onnx.declarations import NodeArg

    return [NodeArg.describe(*entry) for entry in entries]


async def _awaited(future: Future[list[Any]]) -> list[Any]:
    import asyncio

    return await asyncio.wrap_future(future)


class InferenceSession(OnnxRuntimeMethods):
    """Runs one ONNX model on one device. Any number of threads may call `run` at once.

    The model is a path, the bytes of a file, or an `onnx.ModelProto`. It and the next three arguments are as in
    onnxruntime. `device` is one of `vkinfer.devices()`, its index or part of its name.
    `precision="float16"` stores float32 tensors in half precision and uses matrix units.
    `fuse=False` gives every operation a kernel of its own, which helps to find a driver's faults.
    `profile=True` keeps a copy of the latest run's feeds, for `profile()`. `tune=True` makes the first run with new
    shapes search for faster kernels, which takes seconds; what it finds is remembered for all later sessions.
    """

    _function: TracedFunction | None
    _function_on: Callable[[gpu.Device], TracedFunction] | None

    def __init__(
        self,
        path_or_bytes: Source | None = None,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        model: Source | None = None,
        device: gpu.Selector = None,
        precision: Precision = "float32",
        fuse: bool = True,
        profile: bool = False,
        tune: bool = False,
        **ignored: object,
    ) -> None:
        check_precision(precision)
        source = model if path_or_bytes is None else path_or_bytes
        if source is None or (model is not None and path_or_bytes is not None):
            raise KindError("a session needs one model: a path, bytes or an onnx.ModelProto")
        super().__init__(sess_options, ignored)
        options = self._options
        if providers is None or (isinstance(providers, list | tuple) and not providers):
            providers, provider_options = list(options._providers.items()), None
        numbered = requested_device(providers, provider_options)
        # A driver takes about as long to start as a model to read. The model's faults are reported first.
        finish_opening = gpu.start_opening(numbered if device is None else device)
        # Imported only now, so that this too happens while the driver starts.
        from vkinfer.onnx import calls, feeds, loader
        from vkinfer.profiling import host_nodes
        from vkinfer.runtime import Engine, TracedFunction
        from vkinfer.tensors import Tensor, resident_of

        graph = loader.load(source, self._adapt)
        if options.optimized_model_filepath:
            save_model(source, options)
        opened = finish_opening()

        self._inputs = [(name, graph.types[name]) for name in graph.inputs if name not in graph.constants]
        self._defaulted = [(name, graph.types[name]) for name in graph.inputs if name in graph.constants]
        self._outputs = [(name, graph.types[name]) for name in graph.outputs]
        self._binder = feeds.FeedBinder(graph, Tensor)
        self._tensor, self._resident_of = Tensor, resident_of
        self._regroup = calls.regroup
        self._host_nodes = host_nodes(graph) if profile or options.enable_profiling else None
        self._keeps_feeds = profile
        self._latest: tuple[list[Array], Call] | None = None
        # Drafts and general plans give way to better kernels later, which may round differently.
        adaptive = not options.use_deterministic_compute
        kind: Callable[..., TracedFunction] = functools.partial(TracedFunction, general=adaptive, drafts=adaptive)
        if tune:
            from vkinfer.runtime.tuner import TuningFunction

            kind = TuningFunction
        trace = functools.partial(calls.trace, graph)
        self._function_on = lambda opened: kind(Engine(opened, precision, fuse=fuse), trace)
        self._start_on(opened)

    def _start_on(self, device: gpu.Device) -> None:
        from vkinfer.runtime.background import Background

        assert self._function_on is not None
        function = self._function_on(device)
        self._function, self._engine, self._background = function, function.engine, Background(device)

    @property
    def device(self) -> gpu.DeviceInfo:
        """The device that runs the model."""
        return self._engine.device.info

    def get_inputs(self) -> list[NodeArg]:
        """Describe the inputs that need a feed. Those with an initializer may be fed too, but are not listed."""
        return _describe(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Describe the outputs."""
        return _describe(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describe the inputs that have an initializer. Before IR version 4 all weights did, so none is listed."""
        return _describe(self._defaulted if self._ir_version >= 4 else [])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        as_tensors: bool = False,
    ) -> list[Any]:
        """Return the named outputs, or all of them for None, as new arrays.

        A sequence is a list of arrays, and an empty optional is None. The first run with given input shapes
        builds a plan, which later runs replay. Feeds may be tensors, which are read where they lie. With `as_tensors`
        the outputs stay on the device too, but for strings, and the run does not wait for them.
        """
        feeds, call = self._binder.bind(output_names, unwrapped(input_feed))
        outputs, layouts = self._execute(feeds, call, run_options, as_tensors)
        if as_tensors:
            outputs = [output if output.dtype.hasobject else self._tensor(output) for output in outputs]
        return self._regroup(outputs, layouts)

    def submit(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> Future[list[Any]]:
        """Start a `run` on a copy of the feeds, and return a future of its outputs or its error.

        Runs start in order, and several are on the device at once. While eight are unfinished, this waits.
        """
        return self._submit(Future(), output_names, input_feed, run_options, wait=True)

    def arun(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> Coroutine[Any, Any, list[Any]]:
        """As `submit`, for asyncio. The run is queued at once, however many are unfinished, and not when awaited."""
        return _awaited(self._submit(Future(), output_names, input_feed, run_options, wait=False))

    def profile(self) -> Profile:
        """Repeat the latest run with a timestamp around each kernel. The session needs `profile=True`."""
        from vkinfer.profiling import Profile

        kernels = self._latest_kernels()
        if self._host_nodes is None or self._latest is None:
            raise Error("there is nothing to profile: create the session with profile=True, and run it")
        return Profile(self.device.name, tuple(kernels), self._host_nodes)

    def close(self) -> None:
        """Finish the submitted runs, and release the weights and plans. The session cannot run afterwards."""
        self._background.close()
        self._function = self._function_on = self._latest = None
        self._engine.close()

    def __getstate__(self) -> NoReturn:
        raise KindError("a session cannot be pickled or copied: make one in each process, from the model's path")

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

    def _execute(self, feeds: list[Any], call: Call, options: RunOptions | None, keep: bool) -> tuple[list[Any], Any]:
        """Run bound feeds. Return the outputs as arrays, or with `keep` as residents, and their layouts."""
        tensor, profiler = self._tensor, self._profiler
        operands = [self._resident_of(feed) if type(feed) is tensor else feed for feed in feeds]
        start = time.perf_counter() if profiler else 0
        if options is None:
            result = self._traced(operands, call, keep=keep)
        else:
            with stoppable_by(options):
                result = self._traced(operands, call, keep=keep)
        if self._function is None:  # Another thread has closed the session, and this run may have made a plan since.
            self._engine.close()
        if profiler:
            profiler.add_run(start)
        if profiler or self._keeps_feeds:
            self._latest = [feed.numpy() if type(feed) is tensor else feed.copy() for feed in feeds], call
        return result

    def _submit(
        self,
        future: Future[list[Any]],
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        *,
        wait: bool,
    ) -> Future[list[Any]]:
        def prepare() -> Launch:
            given, call = self._binder.bind(output_names, unwrapped(feeds))
            return functools.partial(self._launch, [feed.copy() for feed in given], call, options)

        self._background.submit(future, prepare, wait=wait)
        return future

    def _launch(self, feeds: list[Any], call: Call, options: RunOptions | None) -> tuple[list[Any], Any]:
        outputs, layouts = self._execute(feeds, call, options, keep=True)

        def complete(collect: Callable[[], list[Array]]) -> list[Any]:
            try:
                return self._regroup(collect(), layouts)
            except PrecisionError:  # The feeds are this run's own copies, so it can be repeated.
                return self._regroup(*self._execute(feeds, call, options, keep=False))

        return outputs, complete

    def _move_to(self, index: int) -> None:
        device, engine = gpu.open_device(index), self._traced.engine
        self._background.close()
        self._start_on(device)
        engine.close()

    def _synchronize(self) -> None:
        self._engine.device.synchronize()

    def _latest_kernels(self) -> list[KernelTime]:
        from vkinfer.runtime.profile import time_kernels

        function = self._traced
        return time_kernels(function, *self._latest) if self._latest else []

    def _bind(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> tuple[list[Array], Call]:
        """Return a run's feeds on the host, for those who measure it."""
        given, call = self._binder.bind(output_names, feeds)
        return [feed.numpy() if type(feed) is self._tensor else feed for feed in given], call
