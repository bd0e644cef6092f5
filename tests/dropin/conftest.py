import numpy as np
import onnxruntime
import pytest

import vkinfer


def _plain(item):
    if isinstance(item, np.ndarray):
        return ("array", str(item.dtype), item.shape, item.tolist())
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    return type(item)(map(_plain, item)) if isinstance(item, list | tuple) else (type(item).__name__, item)


@pytest.fixture
def both():
    """Runs a generator function with each module. What it yields must be the same, types included."""

    def compare(program):
        theirs, ours = ([_plain(item) for item in program(module)] for module in (onnxruntime, vkinfer))
        assert theirs
        assert ours == theirs

    return compare
