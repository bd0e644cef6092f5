"""RNN, GRU and LSTM against onnxruntime."""

import numpy as np
import pytest

from tests.support.cases import normal
from tests.support.models import assert_matches_onnxruntime, assert_same_outputs, onnxruntime_session, single_node
from vkinfer.core.errors import Error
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
