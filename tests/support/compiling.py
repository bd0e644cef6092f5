"""Helpers for the tests of the `torch.compile` backend. Importing this module skips a test file without PyTorch."""

from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, from the `torch` extra")


def compiled(model, **keywords):
    from vkinfer.pytorch.backend import compile_graph

    return torch.compile(model, backend=compile_graph, **{"fullgraph": True, **keywords})


def check(model, fast, *inputs, tolerance=1e-4):
    """Compare a compiled model with the eager one, in values, dtypes and shapes, and return its result."""
    ours = fast(*inputs)
    torch.testing.assert_close(ours, model(*inputs), rtol=tolerance, atol=tolerance, equal_nan=True)
    return ours


def compute_with_references(monkeypatch):
    """Replace the device by the primitives' NumPy references, so that a test compiles no pipeline."""
    from vkinfer.core.graph import constant
    from vkinfer.pytorch import backend, execution

    def traced_function(engine, trace, **_):
        def run(arrays):
            return [np.array(x.numpy()) for x in trace(list(map(constant, arrays)), None)[0]], None

        return mock.MagicMock(side_effect=run)

    monkeypatch.setattr(backend.gpu, "open_device", lambda selector: None)
    monkeypatch.setattr(execution, "Engine", mock.Mock())
    monkeypatch.setattr(execution, "TracedFunction", traced_function)
