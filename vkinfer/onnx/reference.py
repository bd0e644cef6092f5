"""Runs a model through the lowerings and the NumPy reference, with no device. It is for checking, not for speed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, constant, evaluate
from vkinfer.core.tracing import TRACER
from vkinfer.onnx.calls import regroup, trace
from vkinfer.onnx.feeds import FeedBinder
from vkinfer.onnx.files import Source
from vkinfer.onnx.loader import load


class _HostTracer:
    """Answers a lowering's questions when every input is a constant."""

    def __init__(self) -> None:
        self.live: list[Callable[[], Iterable[Value]]] = []

    def read(self, value: Value) -> Array:
        return evaluate([value])[0]

    def seed(self) -> Value:
        return constant(np.random.default_rng().integers(1 << 32, size=2, dtype=np.uint32))


def run_reference(model: Source, feeds: Mapping[str, Any], output_names: Sequence[str] | None = None) -> list[Any]:
    """Return the outputs as `InferenceSession.run` does."""
    graph = load(model)
    arrays, call = FeedBinder(graph).bind(output_names, feeds)
    token = TRACER.set(_HostTracer())
    try:
        values, layouts = trace(graph, [constant(array) for array in arrays], call)
    finally:
        TRACER.reset(token)
    return regroup([np.array(array) for array in evaluate(values)], layouts)
