"""Strings, n-grams, image files, labels and trees."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.support.models import assert_matches_onnxruntime, assert_same_outputs, onnxruntime_session, single_node
from vkinfer import InputError, UnsupportedError
from vkinfer.core.graph import constant, digest
from vkinfer.onnx.reference import run_reference


def strings(*texts):
    return np.array(texts, object)


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.float32([0.1, -2, 1e-7, 3e20, np.nan, np.inf, -np.inf]), TensorProto.STRING),
        (np.int64([-(2**63), 2**53 + 1]), TensorProto.STRING),
        (np.array([True, False]), TensorProto.STRING),
        (strings("0.5", "-1e3", "NaN", "+INF", "-inf"), TensorProto.FLOAT),
        (strings("-7", "100.5", str(2**53 + 1)), TensorProto.INT64),
        (strings(str(2**64 - 1)), TensorProto.UINT64),
    ],
)
def test_strings_are_cast_as_onnxruntime_does(run, x, to):
    assert_matches_onnxruntime(*single_node("Cast", [x], to=to), run=run)


def test_a_string_that_is_no_number_is_named():
    with pytest.raises(InputError, match="cannot read 'seven' as int32"):
        run_reference(*single_node("Cast", [strings("seven")], to=TensorProto.INT32))


def test_strings_are_identified_by_their_text():
    first, second = (constant(strings("A-B".lower())) for _ in range(2))
    assert digest(first) == digest(second) != digest(constant(strings("a+b")))


@pytest.mark.parametrize("pattern", [r"\w+", r"[\d.]+", r"(?i)é\W?", r"\\w"])
def test_regular_expressions_mean_what_re2_means(pattern):
    texts = strings("abc", "é", "É", "٣", "3.1", "\\w")
    assert_matches_onnxruntime(*single_node("RegexFullMatch", [texts], pattern=pattern))


@pytest.mark.parametrize("pattern", ["[[:alpha:]]", "("])
def test_a_pattern_that_python_cannot_match_is_refused(pattern):
    with pytest.raises(UnsupportedError, match="pattern"):
        run_reference(*single_node("RegexFullMatch", [strings("a")], pattern=pattern))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_of_strings_are_weighted(mode):
    pool = {"pool_strings": list("ababba"), "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3]}
    reach = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    x = strings(list("abcab"), list("bbaca"))
    assert_matches_onnxruntime(*single_node("TfIdfVectorizer", [x], mode=mode, weights=[0.5, 2, 3, 4], **pool, **reach))


def test_a_damaged_image_decodes_to_an_empty_one():
    assert run_reference(*single_node("ImageDecoder", [np.uint8([1, 2, 3])]))[0].shape == (0, 0, 3)


def tabular(op_type, x, **attributes):
    model, feeds = single_node(op_type, [x], domain="ai.onnx.ml", **attributes)
    next(entry for entry in model.opset_import if entry.domain).version = 5
    return model, feeds


def test_numbers_are_encoded_as_labels(run):
    keys = {"keys_floats": [1.0, np.nan, 3.0]}
    x = np.float32([[3, np.nan], [2, 1]])
    assert_matches_onnxruntime(*tabular("LabelEncoder", x, values_int64s=[5, 6, 7], **keys), run=run)
    assert_matches_onnxruntime(*tabular("LabelEncoder", x, values_strings=list("abc"), **keys), run=run)


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 1), (2, 2), (3, 0)])
def test_trees_are_aggregated_and_transformed(run, aggregate, transform):
    trees = {
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 1],
        "nodes_modes": numpy_helper.from_array(np.uint8([0, 3, 1])),
        "nodes_splits": numpy_helper.from_array(np.float32([0, 0.5, -0.5])),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": numpy_helper.from_array(np.float32([1, -2, 3, 0.5, -1.5])),
    }
    x = np.random.default_rng(0).standard_normal((20, 2)).astype(np.float32)
    x[0] = np.nan
    trees |= {"n_targets": 2, "aggregate_function": aggregate}
    # onnxruntime 1.32 swaps the specification's numbers for softmax and logistic, so it gives only the scores.
    model, feeds = tabular("TreeEnsemble", x, **trees)
    [scores] = onnxruntime_session(model).run(None, feeds)
    expected = [scores, np.exp(scores) / np.exp(scores).sum(1, keepdims=True), 1 / (1 + np.exp(-scores))][transform]
    assert_same_outputs(run(*tabular("TreeEnsemble", x, post_transform=transform, **trees)), [expected])
