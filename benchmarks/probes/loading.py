"""The time to load very long graphs, and to refuse one that is too long."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.results import Reading


def long_graphs() -> Reading:
    import vkinfer
    from vkinfer.onnx.ir.limits import MAX_NODES

    values = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "chain.onnx"
        for name, count in [("warm_up", 10), ("few", 10_000), ("many", 100_000)]:
            file.write_bytes(_chain(count))
            start = time.perf_counter()
            vkinfer.InferenceSession(file).close()
            values[f"{name}_us_per_node"] = 1e6 * (time.perf_counter() - start) / count
        # Protobuf joins the lists of messages that follow each other.
        file.write_bytes(_chain(1000, weights=False) * (MAX_NODES // 1000 + 1))
        start = time.perf_counter()
        with suppress(vkinfer.UnsupportedError):
            vkinfer.InferenceSession(file)
            raise ValueError("a model past the limit was loaded")
        return Reading(values | {"refusal_s": time.perf_counter() - start})


def _chain(count: int, *, weights: bool = True) -> bytes:
    """Additions in reverse order, each with a weight of its own."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [helper.make_node("Add", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in reversed(range(count))]
    terms = [numpy_helper.from_array(np.full(1, i, np.float32), f"w{i}") for i in range(count if weights else 0)]
    source, result = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [4]) for i in (0, count))
    graph = helper.make_graph(nodes, "chain", [source], [result], terms)
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())
