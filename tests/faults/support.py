"""A small model with weights, indices and a dynamic axis, and its expected results."""

import numpy as np
from onnx import helper

from tests.support.graphs import whole
from tests.support.models import make_model

TABLE, WEIGHTS = whole(50, 16), whole(16, 24)


def embedder(*, graph_break=False):
    """With `graph_break`, a shape that depends on computed contents gives the model's plans two stages."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weights"], ["product"]),
        helper.make_node("Relu", ["product"], ["all" if graph_break else "y"]),
    ]
    if graph_break:
        nodes += [
            helper.make_node("ReduceSum", ["rows", "axes"], ["sums"], keepdims=0),
            helper.make_node("Less", ["sums", "plenty"], ["every"]),
            helper.make_node("Compress", ["all", "every"], ["y"], axis=0),
        ]
    constants = {"table": TABLE, "weights": WEIGHTS, "axes": np.int64([1]), "plenty": np.float32(1e9)}
    return make_model(nodes, {"ids": np.int64([0])}, constants=constants)


def ids_of(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, len(TABLE), count)


def embedded(ids):
    return np.maximum(TABLE[ids] @ WEIGHTS, 0)


def answers(session, count, seed=0, **options):
    """Run once, and check the result."""
    ids = ids_of(count, seed)
    (result,) = session.run(None, {"ids": ids}, **options)
    np.testing.assert_array_equal(result.numpy() if options.get("as_tensors") else result, embedded(ids))
