"""PyTorch on CUDA: eager, replayed as a CUDA graph, or compiled and then replayed."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Array, Case, Feeds
from benchmarks.export import load_module
from benchmarks.runners import Loaded

WARM_UP_RUNS = 3

_compiled: dict[Case, Callable[..., Any]] = {}


def require_cuda() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    return f"PyTorch {torch.__version__}"


def check() -> str:
    version = require_cuda()
    # Unpickling a model imports these, which is better done while other processes work too.
    for library in ("torchvision", "transformers.modeling_utils"):
        import_module(library)
    return version


class _Postponed(Exception):
    """Stops the first call of a compiled function before it launches anything."""


def compile_ahead(case: Case, *, precision: str, mode: str) -> None:
    """Do the host's share of compiling. Triton and cuDNN tune in the first run, which waits for an idle GPU."""
    if mode == "compile":
        _compiled[case] = _compile(_forward(case, precision), _device_inputs(case))


def load(case: Case, *, precision: str, mode: str) -> Loaded:
    if case not in _compiled:
        compile_ahead(case, precision=precision, mode=mode)
    forward = _compiled.pop(case, None) or _forward(case, precision)
    inputs = _device_inputs(case)
    launch = partial(forward, *inputs) if mode == "eager" else capture(forward, inputs)
    staged_inputs = [_pinned_like(tensor) for tensor in inputs]
    staged_output = _pinned_like(launch())
    stream = torch.cuda.current_stream()

    def upload(feeds: Feeds) -> None:
        for array, staged, tensor in zip(feeds.values(), staged_inputs, inputs, strict=True):
            staged.copy_(torch.from_numpy(array))
            tensor.copy_(staged, non_blocking=True)

    def run(feeds: Feeds) -> Array:
        upload(feeds)
        staged_output.copy_(launch(), non_blocking=True)
        stream.synchronize()
        output: Array = staged_output.clone().numpy()
        return output

    def replay() -> None:
        launch()
        stream.synchronize()

    def on_device(feeds: Feeds) -> Callable[[], None]:
        upload(feeds)
        return replay

    return Loaded(torch.cuda.get_device_name(), run, on_device)


def _device_inputs(case: Case) -> list[Tensor]:
    """Ones, not the feeds, so that only a working upload can give the right output."""
    return [torch.ones_like(torch.from_numpy(array), device="cuda") for array in case.feeds().values()]


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def _forward(case: Case, precision: str) -> Callable[..., Any]:
    """The model as a function from float32 or integer device tensors to a float32 one."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    dtype = getattr(torch, precision)
    module = load_module(case).to("cuda", dtype)
    if precision == "float16":
        module = module.to(memory_format=torch.channels_last)  # what cuDNN's tensor-core kernels read

    def forward(*inputs: Tensor) -> Any:
        return module(*[x.to(dtype) if x.is_floating_point() else x for x in inputs]).float().contiguous()

    return forward


def _compile(forward: Callable[..., Any], inputs: list[Tensor]) -> Callable[..., Any]:
    torch.backends.mha.set_fastpath_enabled(False)  # an opaque operator, across which Inductor cannot fuse
    postponing = True

    def inductor(graph: Any, examples: list[Tensor]) -> Callable[..., Any]:
        kernels = import_module("torch._inductor").compile(graph, examples)

        def call(*arguments: Tensor) -> Any:
            if postponing:
                raise _Postponed
            return kernels(*arguments)

        return call

    compiled: Callable[..., Any] = torch.compile(forward, dynamic=False, backend=inductor)
    with suppress(_Postponed):
        compiled(*inputs)
    postponing = False
    return compiled


def capture(forward: Callable[..., Any], inputs: list[Tensor]) -> Callable[[], Any]:
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(WARM_UP_RUNS):
            forward(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward(*inputs)
    # The graph holds only the addresses of the weights. This closure keeps their owner alive.
    alive = (forward, output)

    def launch() -> Any:
        graph.replay()
        return alive[1]

    return launch
