"""A group of nodes that is traced by a shortcut gives the same plans and errors as when it is traced node by node."""

import contextvars
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support.models import assert_matches_onnxruntime, make_model
from vkinfer.compiler import compile_graph
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import digest, placeholder, walk
from vkinfer.core.tracing import FUSING
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.interpreting.interpreter import interpret
from vkinfer.onnx.loading.loader import load
from vkinfer.ops.reductions import MAX_ROW_LENGTH, Normalize

X = np.random.default_rng(0).standard_normal((2, 6, 8)).astype(np.float32)


def norm(*, axes=(-1,), keepdims=1, power=2, epsilon=1e-5, dtype=np.float32, opset=13, top="d", outputs="y", fed=""):
    constants = {"power": np.array(power, dtype), "epsilon": np.array(epsilon, dtype), "axes": np.array(axes)}
    given, attribute = (["axes"], {}) if opset >= 18 else ([], {"axes": axes})
    nodes = [
        make_node("ReduceMean", ["x", *given], ["m"], keepdims=keepdims, **attribute),
        make_node("Sub", ["x", "m"], ["d"]),
        make_node("Pow", ["d", "power"], ["s"]),
        make_node("ReduceMean", ["s", *given], ["v"], keepdims=keepdims, **attribute),
        make_node("Add", ["v", "epsilon"], ["p"]),
        make_node("Sqrt", ["p"], ["r"]),
        make_node("Div", [top, "r"], ["y"]),
    ]
    inputs = {"x": X.astype(dtype)} | ({fed: constants[fed]} if fed else {})
    return make_model(nodes, inputs, list(outputs), constants, opset=opset)


def reshape(*, picks=(0, -2), opset=13, outputs=("y",), second="x", **shape_attributes):
    constants = {"i0": np.array(picks[0]), "i1": np.array(picks[1]), "zero": np.array([0]), "rest": np.array([-1])}
    given, attribute = (["zero"], {}) if opset >= 13 else ([], {"axes": [0]})
    nodes = [
        make_node("Neg", ["x"], ["other"]),
        make_node("Shape", ["x"], ["s0"], **shape_attributes),
        make_node("Gather", ["s0", "i0"], ["g0"], axis=0),
        make_node("Shape", [second], ["s1"]),
        make_node("Gather", ["s1", "i1"], ["g1"]),
        make_node("Unsqueeze", ["g0", *given], ["u0"], **attribute),
        make_node("Unsqueeze", ["g1", *given], ["u1"], **attribute),
        make_node("Concat", ["u1", "rest", "u0"], ["shape"], axis=0),
        make_node("Reshape", ["other", "shape"], ["y"]),
    ]
    return make_model(nodes, {"x": X}, outputs, constants, opset=opset)


def traced(graph, shape, dtype=np.float32, *, fusing=True):
    context = contextvars.copy_context()
    context.run(FUSING.set, fusing)
    return context.run(interpret, graph, {"x": placeholder(dtype, shape)})


def in_full(graph):
    return replace(graph, nodes=[replace(node, shortcut=None) for node in graph.nodes])


def described(roots, *, fuse):
    """The results' shapes, the constant ones, and the launches of the others with numbers in place of storages."""
    plan = compile_graph([root for root in roots if not root.is_constant], Target(Traits(), fuse=fuse))
    numbers = {}
    launches = [
        replace(launch, bindings=[(numbers.setdefault(b.storage, len(numbers)), *b[1:]) for b in launch.bindings])
        for launch in plan.launches
    ]
    return [(root.dtype, root.shape, root.is_constant and digest(root)) for root in roots], launches


MODELS = {
    "norm": (norm(), True),
    "norm with axes as an input": (norm(opset=18), True),
    "norm along another axis": (norm(axes=(0,)), False),
    "norm of cubes": (norm(power=3), False),
    "norm that divides its input": (norm(top="x"), False),
    "norm whose deviation is returned": (norm(outputs="yd"), False),
    "norm whose epsilon may be fed": (norm(fed="epsilon"), False),
    "norm whose epsilon adds axes": (norm(epsilon=[[[[1e-5]]]]), False),
    "reshape": (reshape(), True),
    "reshape with axes as an attribute": (reshape(opset=11), True),
    "reshape whose shape is returned": (reshape(outputs=("y", "shape")), True),
    "reshape whose size is returned": (reshape(outputs=("y", "g0")), False),
    "reshape by two tensors": (reshape(second="other"), False),
    "reshape by part of a shape": (reshape(opset=15, start=2), False),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_shortcut_leaves_the_plan_as_it_is(name, fuse):
    model, matches = MODELS[name]
    graph = load(model)
    assert any(node.shortcut for node in graph.nodes) == matches
    for shape in [(2, 6, 8), (1, 1, 5), (3, 4, 1), (1, 2, MAX_ROW_LENGTH + 1)]:
        short, full = (described(traced(each, shape, fusing=fuse), fuse=fuse) for each in (graph, in_full(graph)))
        assert short == full


@pytest.mark.parametrize("name", MODELS)
def test_results_match_onnxruntime(name, run):
    assert_matches_onnxruntime(MODELS[name][0], {"x": X}, run=run, rtol=1e-3)


def test_a_norm_is_traced_as_one_value():
    assert [type(value.op) for value in walk(traced(load(norm()), X.shape)) if value.op] == [Normalize]


@pytest.mark.parametrize("model", [norm(keepdims=0), norm(dtype=np.float16), norm(dtype=np.float64)])
def test_norms_that_the_primitive_would_change_are_left_alone(model):
    assert not any(node.shortcut for node in load(model).nodes)


def test_an_axis_that_the_tensor_lacks_is_blamed_on_its_node():
    with pytest.raises(ShapeError, match=r'Gather "g1".*out of range'):
        traced(load(reshape(picks=(0, 3))), X.shape)


def test_outputs_that_skip_a_group_are_still_computed():
    graph = load(reshape(outputs=("other", "y")))
    assert [value.shape for value in interpret(graph, {"x": placeholder(X.dtype, X.shape)}, ["other"])] == [X.shape]
