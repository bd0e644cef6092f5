"""The random operators, judged by their distributions."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import vkinfer
from tests.support.models import make_model, single_node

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


@pytest.mark.device
def test_runs_and_nodes_differ_unless_seeded():
    seeds = {"a": {}, "b": {}, "fixed": {"seed": 5.0}}
    nodes = [helper.make_node("RandomUniform", [], [name], shape=[64], **seed) for name, seed in seeds.items()]
    with vkinfer.InferenceSession(make_model(nodes, outputs=list(seeds))) as session:
        first, second = session.run(None, {}), session.run(None, {})
    assert len({x.tobytes() for x in (*first[:2], *second[:2])}) == 4
    np.testing.assert_array_equal(first[2], second[2])
