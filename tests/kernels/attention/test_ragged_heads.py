"""Decoding with heads that do not divide evenly among their threads. CI also runs these on SwiftShader."""

import numpy as np
import pytest

from tests.kernels.attention.test_paged import check_batch
from tests.support.attention import TOLERANCES, option_cases
from tests.support.graphs import check, make_engine, normal
from tests.support.models import assert_matches_onnxruntime, run_on_device, single_node

pytestmark = pytest.mark.parametrize("width", [80, 200])


def test_a_dense_cache(device, width):
    operands = [normal(1, 2, length, width, seed=seed) for seed, length in enumerate((1, 300, 300))]
    assert_matches_onnxruntime(*single_node("Attention", operands, opset=23), run=run_on_device)


def test_new_keys_after_a_gap(device, width):
    function, arrays = option_cases(3, 150, width)["a gap and all the rest"]
    check(make_engine(device), function, *arrays, tolerance=TOLERANCES[False])


def test_a_paged_cache(device, width):
    check_batch(make_engine(device), (8, 2, width, 16, np.float16), {}, 1e-5)
