"""Random test inputs with fixed seeds."""

import numpy as np


def integers(low, high, shape, dtype=np.int32):
    return np.random.default_rng(1).integers(low, high, shape).astype(dtype)


def floats(*shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)
