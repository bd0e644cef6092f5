"""The random operators, judged by their distributions."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import vkinfer
from tests.support.models import make_graph, make_model, single_node

COUNT = 40_000


def test_uniform_values_fill_their_range_evenly(run):
    (x,) = run(*single_node("RandomUniform", [], shape=[COUNT], low=-1.0, high=3.0, seed=1.0))
    assert np.abs(np.sort(x) - np.linspace(-1, 3, COUNT)).max() < 0.05


def test_float16_values_stay_below_the_upper_bound(run):
    (x,) = run(*single_node("RandomUniformLike", [np.zeros(COUNT, np.float16)]))
    assert x.dtype == np.float16
    assert 0.99 < x.max() < 1


def test_normal_values_have_their_moments(run):
    (x,) = run(*single_node("RandomNormalLike", [np.zeros(COUNT, np.float32)], mean=2.0, scale=3.0))
    standard = (x - 2) / 3
    np.testing.assert_allclose([(standard**power).mean() for power in (1, 2)], [0, 1], atol=0.05)
    assert abs((standard**4).mean() - 3) < 0.35


def test_bernoulli_follows_its_probabilities(run):
    chances = np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))
    (x,) = run(*single_node("Bernoulli", [chances], dtype=TensorProto.BOOL, seed=2.0))
    assert x.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


def test_multinomial_follows_its_logits_and_skips_impossible_classes(run):
    chances = np.float32([[0, 0.1, 0, 0.6, 0.3, 0], [0.5, 0, 0, 0, 0, 0.5]])
    with np.errstate(divide="ignore"):
        (x,) = run(*single_node("Multinomial", [np.log(chances) + 100], sample_size=COUNT, seed=3.0))
    shares = np.array([np.bincount(row, minlength=6) for row in x]) / COUNT
    np.testing.assert_allclose(shares, chances, rtol=0.06)


def draws(model, feeds=None, **options):
    """Return the bytes of each output of a new session's first three runs."""
    with vkinfer.InferenceSession(model, **options) as session:
        return [x.tobytes() for _ in range(3) for x in session.run(None, feeds or {})]


@pytest.mark.device
def test_without_a_seed_runs_nodes_and_sessions_differ():
    nodes = [helper.make_node("RandomUniform", [], [name], shape=[64]) for name in "ab"]
    model = make_model(nodes, outputs=["a", "b"])
    assert len({*draws(model), *draws(model)}) == 12


@pytest.mark.device
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("RandomUniform", [], {"shape": [64]}),
        ("RandomNormalLike", [np.zeros(64, np.float32)], {}),
        ("Bernoulli", [np.full(64, 0.5, np.float32)], {}),
        ("Multinomial", [np.zeros((1, 9), np.float32)], {"sample_size": 64}),
        ("Dropout", [np.ones(64, np.float32), np.float32(0.5), True], {}),
    ],
)
def test_with_a_seed_runs_differ_and_sessions_repeat(op_type, inputs, attributes):
    kind = int if op_type == "Dropout" else float
    first, other = (single_node(op_type, inputs, seed=kind(seed), **attributes) for seed in (1, 2))
    assert draws(*first) == draws(*first)
    assert len({*draws(*first), *draws(*other)}) == 6


@pytest.mark.device
def test_with_a_seed_the_iterations_of_a_loop_differ():
    nodes = [
        helper.make_node("Identity", ["going"], ["still"]),
        helper.make_node("RandomUniform", [], ["drawn"], shape=[8], seed=1.0),
    ]
    body = make_graph(nodes, {"round": np.int64(0), "going": True}, ["still", "drawn"])
    model = make_model([helper.make_node("Loop", ["rounds", ""], ["y"], body=body)], constants={"rounds": np.int64(4)})
    assert draws(model) == draws(model)
    assert len(np.unique(np.frombuffer(b"".join(draws(model)), np.float32))) == 3 * 4 * 8
