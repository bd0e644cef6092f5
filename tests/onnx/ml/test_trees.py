"""Ensembles of trees."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

import vkinfer
from tests.support.models import assert_matches_onnxruntime, assert_same_outputs, make_model, onnxruntime_session
from tests.support.operators import floats
from tests.support.tabular import ML, coarse, ml_node, trees
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.onnx.loading.loader import load
from vkinfer.onnx.reference import run_reference

X = coarse(70)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def regressor(x=X, targets=(0,), n_targets=None, *, shape=None, **options):
    lists = trees("target", targets, **(shape or {})) | options
    return ml_node("TreeEnsembleRegressor", x, n_targets=n_targets or len(targets), **lists)


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("votes", ["all", "some", "tree"])
def test_votes_are_aggregated(function, votes):
    options = {"aggregate_function": function, "base_values": [1.0, 2.0, 3.0, 4.0]}
    assert_matches_onnxruntime(*regressor(X, [0, 1, 3], 4, shape={"votes": votes, "count": 4}, **options))


@pytest.mark.parametrize("transform", [*TRANSFORMS, "PROBIT"])
@pytest.mark.parametrize("targets", [[0], [0, 2]])
def test_scores_are_transformed(transform, targets):
    shape = {"weights": lambda rng: rng.random() / 11}
    assert_matches_onnxruntime(
        *regressor(X, targets, 2 * len(targets) - 1, shape=shape, post_transform=transform), atol=3e-4
    )


@pytest.mark.parametrize("ids", [[0], [1], [0, 1]])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [5, 7]}, {"classlabels_strings": ["no", "yes"]}])
def test_two_classes_follow_onnxruntime(ids, labels):
    bases = [{}, {"base_values": [0.1]}, {"base_values": [0.1, -0.2]}]
    for base, transform, weights in itertools.product(bases, TRANSFORMS[:3], [None, lambda rng: rng.random() / 3]):
        lists = trees("class", ids, weights=weights, count=3) | labels | base
        assert_matches_onnxruntime(*ml_node("TreeEnsembleClassifier", X[:20], post_transform=transform, **lists))


@pytest.mark.parametrize("votes", ["all", "some", "tree"])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, 0.2, -0.3, 0.0]}])
def test_a_class_without_votes_wins_only_by_its_base_value(votes, base):
    lists = trees("class", [0, 1, 3], count=3, votes=votes, weights=lambda rng: rng.normal() - 1) | base
    assert_matches_onnxruntime(*ml_node("TreeEnsembleClassifier", X, classlabels_int64s=[9, 8, 7, 6], **lists))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_classes_with_equal_votes_tie_exactly(run, dtype):
    lists = trees("class", [0, 1, 2], count=30, votes="some", weights=lambda _: 1 / 30)
    model, feeds = ml_node("TreeEnsembleClassifier", coarse(70, dtype=dtype), classlabels_strings=list("cab"), **lists)
    top = np.sort(onnxruntime_session(model).run(None, feeds)[1])
    assert (top[:, -1] == top[:, -2]).any()
    assert_matches_onnxruntime(model, feeds, run=run, rtol=0, atol=0)


@pytest.mark.float64
def test_doubles_are_compared_with_all_their_digits(run):
    lists = trees("target", [0])
    thresholds = np.float64(lists.pop("nodes_values"))
    thresholds[::2] *= 1 + 1e-12
    lists["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    model, feeds = ml_node("TreeEnsembleRegressor", coarse(70, dtype=np.float64), n_targets=1, **lists)
    assert_matches_onnxruntime(model, feeds, run=run, rtol=0, atol=0)


def test_double_thresholds_are_not_rounded_for_float_features():
    lists = trees("target", [0])
    thresholds = np.float64(lists.pop("nodes_values")) + np.resize([1e-12, -1e-12, 0], len(lists["nodes_modes"]))
    lists["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    model, feeds = ml_node("TreeEnsembleRegressor", X.astype(np.float64), n_targets=1, **lists)
    actual = run_reference(*ml_node("TreeEnsembleRegressor", X, n_targets=1, **lists))
    assert_same_outputs(actual, onnxruntime_session(model).run(None, feeds))


def chains(count, depth):
    """Trees in which branch n leads to a leaf of weight n if feature 0 is at most n, and else to the next branch."""
    ids = np.arange(2 * depth + 1)
    is_leaf = (ids % 2 == 1) | (ids == ids[-1])
    own = {
        "nodes_nodeids": ids,
        "nodes_featureids": 0 * ids,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": ids / 2,
        "nodes_truenodeids": ids + 1,
        "nodes_falsenodeids": ids + 2,
        "target_nodeids": ids[is_leaf],
        "target_ids": 0 * ids[is_leaf],
        "target_weights": np.float32(ids[is_leaf] // 2),
    }
    lists = {name: np.tile(entries, count).tolist() for name, entries in own.items()}
    tree_ids = {"nodes_treeids": ids.size, "target_treeids": depth + 1}
    return lists | {name: np.repeat(np.arange(count), n).tolist() for name, n in tree_ids.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("count", "depth"), [(70_000, 1), (200, 3000)])
def test_many_or_deep_trees_stay_within_the_loop_limit_of_software_drivers(device, count, depth):
    x = np.float32([[0], [depth + 1]])
    model, feeds = ml_node("TreeEnsembleRegressor", x, n_targets=1, **chains(count, depth))
    (y,) = vkinfer.InferenceSession(model, device=device.info.index).run(None, feeds)
    assert y.tolist() == [[0], [count * depth]]


def test_float16_precision_does_not_round_features(device):
    x, scale = np.float32(np.arange(64 * 64).reshape(64, 64) / 4096 + 2 - 1e-4), np.float32(1.0001)
    nodes = [
        helper.make_node("Mul", ["x", "scale"], ["features"]),
        helper.make_node("MatMul", ["features", "w"], ["z"]),
        helper.make_node("TreeEnsembleRegressor", ["features"], ["y"], domain=ML, n_targets=1, **chains(1, 4)),
    ]
    model = make_model(nodes, {"x": x}, ["y", "z"], {"scale": scale, "w": floats(64, 64)})
    y, _ = vkinfer.InferenceSession(model, device=device.info.index, precision="float16").run(None, {"x": x})
    assert np.float16(x[0, 0] * scale) == 2 < x[0, 0] * scale
    np.testing.assert_array_equal(y, np.ceil(x[:, :1] * scale))


@pytest.mark.parametrize(
    ("name", "position", "entry", "message"),
    [
        ("nodes_falsenodeids", 2, 0, "a tree has a cycle"),
        ("nodes_truenodeids", 0, 0, "a tree has a cycle"),
        ("nodes_truenodeids", 0, 9, "tree 0 has no node 9"),
        ("nodes_truenodeids", 0, -1, "node -1"),
        ("nodes_nodeids", 1, 0, "tree 0 has node 0 twice"),
        ("nodes_featureids", 0, -1, "feature -1"),
        ("nodes_modes", 0, "BRANCH", "the mode 'BRANCH'"),
        ("nodes_values", slice(1), [], "nodes_values has 4 entries, but must have 5"),
        ("target_ids", 0, 1, "target 1"),
        ("target_treeids", 0, 3, "tree 3 has no node 1"),
    ],
)
def test_a_damaged_tree_is_refused_at_load(name, position, entry, message):
    lists = chains(1, 2)
    lists[name][position] = entry
    with pytest.raises(ModelError, match=f"TreeEnsembleRegressor .*{message}"):
        load(ml_node("TreeEnsembleRegressor", X, n_targets=1, **lists)[0])


def test_too_few_features_are_refused():
    with pytest.raises(ShapeError, match="the input has 2 features, but the trees read 5"):
        run_reference(*regressor(X[:, :2]))


def ensemble(x, **options):
    """Two trees, of which the first has two tests of membership."""
    lists = {
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 1],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 6, 1])),
        "nodes_splits": numpy_helper.from_array(np.array([0, 0.5, -0.5], x.dtype)),
        "membership_values": numpy_helper.from_array(np.array([1, -2, 0, np.nan, 2, -1, np.nan], x.dtype)),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": numpy_helper.from_array(np.array([1, -2, 3, 0.1, -1.5], x.dtype)),
    }
    return ml_node("TreeEnsemble", x, version=5, n_targets=2, **lists | options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 1), (2, 2), (3, 0)])
def test_tree_ensemble_has_sets_and_numbered_options(dtype, aggregate, transform):
    x = np.round(coarse(200, 2, dtype))  # onnxruntime truncates a feature before it tests membership.
    # onnxruntime 1.32 swaps the specification's numbers for softmax and logistic, so it gives only the scores.
    model, feeds = ensemble(x, aggregate_function=aggregate)
    [scores] = onnxruntime_session(model).run(None, feeds)
    expected = [scores, np.exp(scores) / np.exp(scores).sum(1, keepdims=True), 1 / (1 + np.exp(-scores))][transform]
    assert_same_outputs(run_reference(*ensemble(x, aggregate_function=aggregate, post_transform=transform)), [expected])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 3]}, "cycle"),
        ({"nodes_falsenodeids": [5, 1, 4]}, "leaf 5"),
        ({"tree_roots": [3]}, "node 3"),
    ],
)
def test_a_damaged_tree_ensemble_is_refused_at_load(options, message):
    with pytest.raises(ModelError, match=message):
        load(ensemble(X, **options)[0])
