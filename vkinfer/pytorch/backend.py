"""The function that `torch.compile` calls with each graph that it has captured."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from vkinfer import gpu
from vkinfer.core.arguments import Precision, chosen_precision
from vkinfer.core.errors import Error, InputError, UnsupportedError
from vkinfer.pytorch.decompositions import decompositions, interpolate
from vkinfer.pytorch.execution import CompiledGraph
from vkinfer.pytorch.graph_breaks import separate_entry_of, watch_frames_of
from vkinfer.pytorch.results import Results
from vkinfer.pytorch.translation import example, translate

_OPTIONS = ("device", "precision")


def compile_graph(
    module: Any, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph for inference on a Vulkan device. The `options` are `InferenceSession`'s. `mode` has no effect.

    An error is raised by the function that this returns. PyTorch would wrap one that was raised here, or, if it is
    told to suppress errors, run the graph on the CPU.
    """
    options = options or {}
    try:
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise InputError(f"the backend has no option {unknown[0]!r}: its options are {' and '.join(_OPTIONS)}")
        precision = chosen_precision(options.get("precision"))
        _check_gradients(module, inputs)
        device = gpu.open_device(options.get("device"))
        for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.interpolate):
            node.target = interpolate
        module.recompile()
        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=lambda *_: _refuse_gradients(module, inputs),
            inference_compiler=lambda graph, _: _compile_aten(graph, device, precision),
            decompositions=decompositions(),
        )(module, inputs)
    except Error as error:
        return _raising(type(error), str(error))
    return compiled


def _raising(kind: type[Error], message: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> NoReturn:
        raise kind(message)

    return refuse


def _check_gradients(module: Any, inputs: Sequence[Any]) -> None:
    """Refuse the usual case early, so that no backward graph is traced only to be refused."""
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) is not None for x in results):
        _refuse_gradients(module, inputs)


def _refuse_gradients(module: Any, inputs: Sequence[Any]) -> NoReturn:
    nodes = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    sources = [getattr(node, "_dynamo_source", None) or node for node, x in nodes if getattr(x, "requires_grad", False)]
    cause = f", because {sources[0].name} has requires_grad=True" if sources else ""
    raise UnsupportedError(
        f"this call needs gradients{cause}. The vkinfer backend is for inference: "
        "call the model under torch.no_grad() or torch.inference_mode()"
    )


def _compile_aten(module: Any, device: gpu.Device, precision: Precision) -> CompiledGraph:
    """Compile a functional graph. AOTAutograd writes back what the model changes in its inputs and buffers."""
    results = Results(module.graph)
    program = translate(module, results.wanted)
    metadata, inputs = TracingContext.get().fw_metadata, list(map(example, module.graph.find_nodes(op="placeholder")))
    kept = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    weights = [position for position, x in enumerate(inputs) if position in kept and _has_fixed_layout(x)]
    return CompiledGraph(program, results.assembler(), weights, device, precision)


def _has_fixed_layout(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and all(type(size) is int for size in (*x.shape, *x.stride()))


watch_frames_of(compile_graph)
separate_entry_of(compile_graph)
