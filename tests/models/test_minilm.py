"""all-MiniLM-L6-v2: dynamic lengths, int64 inputs and padding masks."""

import numpy as np
import pytest

import vkinfer
from tests.models.compare import PRECISIONS, TOLERANCE, assert_close, reference_session
from tests.models.downloads import fetch
from tests.models.sentences import CAT, KITTEN, PARAGRAPH, RATES, pool, tokenize

pytestmark = pytest.mark.device

BATCHES = {
    "one word": ["Hello"],
    "one sentence": [CAT],
    "a paragraph": [PARAGRAPH],
    "three, padded": [CAT, KITTEN, RATES],
    "mostly padding": ["Yes", PARAGRAPH],
}


@pytest.fixture(scope="module", params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def session(precision):
    """One session for every shape, as an application would keep."""
    return vkinfer.InferenceSession(fetch("minilm.onnx"), precision=precision)


@pytest.fixture(scope="module")
def reference():
    return reference_session(fetch("minilm.onnx"))


def embed(session, sentences):
    feeds = tokenize(sentences)
    return pool(session.run(None, feeds)[0], feeds)


@pytest.mark.parametrize("batch", BATCHES)
def test_token_states_match_onnxruntime(session, reference, precision, batch):
    feeds = tokenize(BATCHES[batch])
    (states,), (expected,) = session.run(None, feeds), reference.run(None, feeds)
    if precision == "float32":
        assert_close([states], [expected])
    else:
        # The states of padding, which nothing reads, are ill-conditioned: rounding the matmuls' operands in
        # onnxruntime moves some of them twenty times as far as the rest.
        tokens = feeds["attention_mask"] > 0
        assert_close([states[tokens]], [expected[tokens]], 2e-3)
        assert np.isfinite(states).all()


def test_a_paraphrase_is_closer_than_an_unrelated_sentence(session):
    cat, kitten, rates = embed(session, [CAT, KITTEN, RATES])
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_padding_does_not_change_an_embedding(session, precision):
    (alone,) = embed(session, [CAT])
    padded = embed(session, [CAT, KITTEN, RATES])[0]
    np.testing.assert_allclose(padded, alone, rtol=0, atol=TOLERANCE[precision] * np.abs(alone).max())
