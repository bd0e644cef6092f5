"""The memory that a session holds, beside what the ONNX graph itself says that it needs."""

import gc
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
    before = resident_bytes()

    session = vkinfer.InferenceSession(case.file("model.onnx"), precision=runner.precision)
    require_right(case_error(session.run(None, feeds)[0], case), runner.tolerance)
    gc.collect()
    use, growth = device.memory_in_use(), resident_bytes() - before
    if device.info.software:
        growth -= use.storage_bytes  # Its memory is the process's.
    weights, activations = graph_needs(onnx.load(case.file("model.onnx")), feeds)
    values = {"device": use.storage_bytes, "reserved": use.reserved_storage_bytes, "weights": weights}
    values |= {"activations": activations, "host_beyond_file": growth - case.file("model.onnx").stat().st_size}
    return Reading({name: size / 1e6 for name, size in values.items()})


def graph_needs(model: Any, feeds: dict[str, Any]) -> tuple[int, int]:
    """Bytes of weights, and the most bytes of activations alive at one node."""
    import onnx
    import onnxruntime

    graph, sizes = model.graph, {name: array.nbytes for name, array in feeds.items()}
    last_use = {value.name: len(graph.node) for value in graph.output}
    # Shape inference leaves many sizes unknown, so every tensor is fetched once.
    everything = onnx.ModelProto.FromString(model.SerializeToString())
    inner = [name for node in graph.node for name in node.output if name and name not in last_use]
    everything.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    names = [value.name for value in everything.graph.output]
    arrays = onnxruntime.InferenceSession(everything.SerializeToString()).run(names, feeds)
    sizes |= {name: array.nbytes for name, array in zip(names, arrays, strict=True)}
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input} | last_use
    alive, peak = {value.name for value in graph.input}, 0
    for index, node in enumerate(graph.node):
        if alive.intersection(node.input):
            alive.update(node.output)
        peak = max(peak, sum(sizes.get(name, 0) for name in alive))
        alive = {name for name in alive if last_use.get(name, -1) > index}
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer), peak


def resident_bytes() -> int:
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
