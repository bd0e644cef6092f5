"""Compact tables of single-node models for parametrised tests."""

import numpy as np
import pytest

from tests.support.models import single_node


def i64(values):
    return np.array(values, np.int64)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def case(op_type, *inputs, **attributes):
    """Return the parameters `model` and `feeds`, named after the first input and the attributes."""
    label = "-".join([op_type, *(f"{x.dtype}{list(x.shape)}" for x in inputs[:1]), *map(str, attributes.values())])
    return pytest.param(*single_node(op_type, inputs, **attributes), id=label)
