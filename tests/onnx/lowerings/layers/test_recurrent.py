"""RNN, GRU and LSTM against onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest

import vkinfer
from tests.gpu.support import spy
from tests.support.cases import normal
from tests.support.models import assert_matches_onnxruntime, assert_same_outputs, onnxruntime_session, single_node
from tests.support.symbolic import SymbolicPlan
from vkinfer import ops
from vkinfer.core.errors import Error
from vkinfer.core.graph import placeholder
from vkinfer.core.symbolic import ShapeEnv
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.lowerings.layers import recurrent
from vkinfer.onnx.reference import run_reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 5, 6


def layer(op_type, lengths=None, layout=0, **attributes):
    directions, width = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op_type] * HIDDEN
    x, states = normal(STEPS, BATCH, FEATURES), [normal(directions, BATCH, HIDDEN, seed=seed) for seed in (1, 2)]
    if layout:
        x, states = x.swapaxes(0, 1), [state.swapaxes(0, 1) for state in states]
    weights = [normal(directions, width, FEATURES), normal(directions, width, HIDDEN), normal(directions, 2 * width)]
    inputs = [x, *(w * 0.4 for w in weights), None if lengths is None else np.int32(lengths), states[0]]
    if op_type == "LSTM":
        inputs += [states[1], normal(directions, 3 * HIDDEN)]
    outputs = 3 if op_type == "LSTM" else 2
    return single_node(
        op_type, inputs, constants=(1, 2, 3), outputs=outputs, hidden_size=HIDDEN, layout=layout, **attributes
    )


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize(
    "options",
    [{"direction": "reverse"}, {"direction": "bidirectional", "lengths": [4, 2, 0]}, {"clip": 0.4}],
    ids=["reverse", "lengths", "clip"],
)
def test_options_of_every_layer(op_type, options, run):
    assert_matches_onnxruntime(*layer(op_type, **options), run=run)


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.7]}),
    ],
)
def test_variants_of_cells(op_type, options, run):
    assert_matches_onnxruntime(*layer(op_type, **options), run=run)


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_layout_is_a_transposition(op_type, run):
    model, feeds = layer(op_type, [1, 4, 3], direction="bidirectional")
    every, *final = onnxruntime_session(model).run(None, feeds)
    expected = [np.moveaxis(every, 2, 0), *(state.swapaxes(0, 1) for state in final)]
    assert_same_outputs(run(*layer(op_type, [1, 4, 3], layout=1, direction="bidirectional")), expected)


def test_weights_of_the_wrong_shape_are_named():
    model, feeds = single_node("LSTM", [normal(2, 1, 3), normal(1, 8, 4), normal(1, 8, 2)], hidden_size=2)
    with pytest.raises(Error, match=r"W has shape \[1, 8, 4\], but must have \[1, 8, 3\]"):
        run_reference(model, feeds)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float64, marks=pytest.mark.float64)])
def test_other_dtypes(op_type, dtype, run):
    arrays = [normal(STEPS, BATCH, FEATURES), *parameters(op_type, HIDDEN)]
    arrays = [array.astype(np.float16) for array in arrays]

    def node(dtype):
        inputs = [array.astype(dtype) for array in arrays]
        return single_node(op_type, inputs, constants=(1, 2, 3), hidden_size=HIDDEN, direction="bidirectional")

    model, feeds = node(np.float32)
    expected = [result.astype(dtype) for result in onnxruntime_session(model).run(None, feeds)]
    assert_same_outputs(run(*node(dtype)), expected, rtol=1e-3 if dtype == np.float16 else 1e-5, atol=1e-6)


def parameters(op_type, hidden):
    """W, R and B of a bidirectional layer."""
    width = GATES[op_type] * hidden
    return [normal(2, *shape) * 0.5 / hidden**0.5 for shape in [(width, FEATURES), (width, hidden), (2 * width,)]]


def test_planning_and_recording_cost_the_same_for_any_length(device, monkeypatch):
    monkeypatch.setattr(device, "traits", replace(device.traits, max_invocations=128))  # Too few to hold 132 units.
    recorded = spy(monkeypatch, "vkCmdDispatch")
    counts = []
    for steps in (100, 1000):
        inputs = [normal(steps, 1, FEATURES), *parameters("RNN", 132)]
        model, feeds = single_node("RNN", inputs, constants=(1, 2, 3), hidden_size=132, direction="bidirectional")
        results = vkinfer.InferenceSession(model, precision="float32").run(None, feeds)
        assert_same_outputs(results, onnxruntime_session(model).run(None, feeds))
        counts.append(len(recorded))
        recorded.clear()
    assert counts[0] == counts[1] < 100


@pytest.mark.parametrize(("op_type", "hidden"), [("LSTM", 6), ("GRU", 132)], ids=["resident", "stepped"])
def test_one_plan_takes_any_length_and_batch_from_data(device, op_type, hidden):
    shape_env = ShapeEnv()
    steps, batch = (shape_env.variable(1, 0, most, typical=9, from_data=True) for most in (10_000, 4))
    inputs = [placeholder(np.float32, (steps, batch, FEATURES)), placeholder(np.int32, (batch,))]
    weights = parameters(op_type, hidden)
    lowering = getattr(recurrent, op_type.lower())
    outputs = lowering(inputs[0], *map(ops.constant, weights), inputs[1], direction="bidirectional")
    plan = SymbolicPlan(shape_env, inputs, outputs, Target(replace(device.traits, max_invocations=128)))
    for count, lengths in [(1, [1]), (131, [131, 0, 130]), (5, [2, 5, 1, 4])]:
        x, lengths = normal(count, len(lengths), FEATURES), np.int32(lengths)
        options = {"outputs": len(outputs), "hidden_size": hidden, "direction": "bidirectional"}
        model, feeds = single_node(op_type, [x, *weights, lengths], **options)
        results = plan.run(device, [count, len(lengths)], [x, lengths])
        assert_same_outputs(results, onnxruntime_session(model).run(None, feeds))
    every, *final = plan.run(device, [0, 2], [normal(0, 2, FEATURES), np.int32([0, 0])])
    assert every.shape == (0, 2, 2, hidden) and not np.any(final)
    assert plan.run(device, [3, 0], [normal(3, 0, FEATURES), np.int32([])])[0].shape == (3, 2, 0, hidden)
