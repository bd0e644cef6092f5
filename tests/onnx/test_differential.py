"""Random models of several operators give onnxruntime's results, as their shapes change and with inf and NaN.

VKINFER_TEST_GRAPHS sets how many models run, and VKINFER_TEST_SEED draws others.
"""

import os

import pytest

import vkinfer
from tests.support.graphs import assert_close
from tests.support.models import onnxruntime_session
from tests.support.random_models import random_model

COUNT = int(os.environ.get("VKINFER_TEST_GRAPHS", "12"))
FIRST = int(os.environ.get("VKINFER_TEST_SEED", "0")) * 1_000_000


@pytest.mark.device
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_models_agree_with_onnxruntime(seed):
    model, runs = random_model(seed)
    expected = onnxruntime_session(model)
    with vkinfer.InferenceSession(model) as session:
        for feeds in runs:
            for actual, wanted in zip(session.run(None, feeds), expected.run(None, feeds), strict=True):
                assert_close(actual, wanted, 1e-4)
