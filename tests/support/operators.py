"""Shorthands for testing one operator at a time."""

import zlib

import numpy as np
import pytest

from tests.support.models import assert_matches_onnxruntime, single_node
from vkinfer.core.errors import Error
from vkinfer.onnx.reference import run_reference


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def floats(*shape, dtype=np.float32, seed=0):
    """Normally distributed numbers that depend only on the arguments."""
    return _generator(shape, seed).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64, seed=0):
    """Numbers from `low` up to but not including `high` that depend only on the arguments."""
    return _generator(shape, seed).integers(low, high, shape).astype(dtype)


def i64(*numbers):
    return np.array(numbers, np.int64)


def agrees(run, op_type, inputs, *, rtol=1e-4, atol=1e-5, **options):
    """Check one node against onnxruntime. `options` are those of `single_node`."""
    assert_matches_onnxruntime(*single_node(op_type, inputs, **options), run=run, rtol=rtol, atol=atol)


def result(run, op_type, inputs, **options):
    """Return the first output of one node."""
    return run(*single_node(op_type, inputs, **options))[0]


def refuses(message, op_type, inputs, **options):
    """Check that one node fails with an error that names it and contains `message`."""
    with pytest.raises(Error) as caught:
        run_reference(*single_node(op_type, inputs, **options))
    assert op_type in str(caught.value)
    assert message in str(caught.value)
