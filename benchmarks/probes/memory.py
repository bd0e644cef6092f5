"""The memory that a session holds, beside what the ONNX graph itself says that it needs."""

import gc
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.probes.support import one_node_model, require_right
from benchmarks.results import Reading
from benchmarks.runners import Runner
from benchmarks.timing import case_error


def footprint(runner: Runner, case: Case) -> Reading:
    import onnx

    import vkinfer
    from vkinfer.gpu import open_device

    # A small product first, so that the driver and its compiler are loaded before the host's memory is counted.
    feeds, small = case.feeds(), np.ones((64, 64), np.float32)
    with vkinfer.InferenceSession(one_node_model("MatMul", small, small)) as session:
        session.run(None, {"x": small})
    device = open_device(session.device.index)
    device.synchronize()
    device.memory_in_use()
    before = _resident_bytes()

    session = vkinfer.InferenceSession(case.file("model.onnx"), precision=runner.precision)
    require_right(case_error(session.run(None, feeds)[0], case), runner.tolerance)
    gc.collect()
    use, growth = device.memory_in_use(), _resident_bytes() - before
    if device.info.software:
        growth -= use.storage_bytes  # Its memory is the process's.
    weights, activations = graph_needs(onnx.load(case.file("model.onnx")))
    values = {"device": use.storage_bytes, "reserved": use.reserved_storage_bytes, "weights": weights}
    values |= {"activations": activations, "host_beyond_file": growth - case.file("model.onnx").stat().st_size}
    return Reading({name: size / 1e6 for name, size in values.items()})


def graph_needs(model: Any) -> tuple[int, int]:
    """Bytes of weights, and the most bytes of activations alive at one node. Unknown shapes count as nothing."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph

    def nbytes(element: int, shape: list[int]) -> int:
        return math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(element).itemsize if element else 0

    sizes = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape"):
            sizes[value.name] = nbytes(tensor.elem_type, [axis.dim_value for axis in tensor.shape.dim])
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
    last_use |= {value.name: len(graph.node) for value in graph.output}
    alive, peak = {value.name for value in graph.input}, 0
    for index, node in enumerate(graph.node):
        if alive.intersection(node.input):
            alive.update(node.output)
        peak = max(peak, sum(sizes.get(name, 0) for name in alive))
        alive = {name for name in alive if last_use.get(name, -1) > index}
    return sum(nbytes(tensor.data_type, list(tensor.dims)) for tensor in graph.initializer), peak


def _resident_bytes() -> int:
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
