"""The `onnx.backend` interface. This module is itself a backend: pass it to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend.base import BackendRep, namedtupledict

from vkinfer.core.errors import InputError, ModelError, UnsupportedError
from vkinfer.onnx.ir.dtypes import to_onnx
from vkinfer.onnx.ir.limits import NEWEST_OPSET
from vkinfer.onnx.loading.loader import load
from vkinfer.session import InferenceSession

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A session behind the interface of `onnx.backend`."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [entry.name for entry in session.get_inputs()]
        self._result = namedtupledict("Outputs", [entry.name for entry in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list of inputs, one array, or a dict by name. The result is indexed by position or by name."""
        return self._result(*self.session.run(None, _by_name(self._inputs, inputs)))


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) > len(names):
        raise InputError(f"{len(listed)} inputs are given, but the model takes {len(names)}")
    return dict(zip(names, listed, strict=False))


def supports_device(device: str) -> bool:
    """Accept "VULKAN", "VULKAN:<index>" and "CPU", which ONNX's test runner uses for arrays in host memory."""
    return device.upper().partition(":")[0] in ("CPU", "VULKAN")


def is_compatible(model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Tell whether the model is valid and all its operators are supported."""
    try:
        load(model)
    except (ModelError, UnsupportedError):
        return False
    return supports_device(device)


def prepare(model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Load a model.

    `precision` and `fuse` go to the session. Other keywords, such as the test runner's, are ignored.
    """
    if not supports_device(device):
        raise InputError(f'device must be "CPU" or "VULKAN" for the default, or such as "VULKAN:0", not {device!r}')
    kind, _, index = device.partition(":")
    options = {name: kwargs[name] for name in ("precision", "fuse") if name in kwargs}
    selector = index if index and kind.upper() == "VULKAN" else None
    return PreparedModel(InferenceSession(model, device=selector, **options))


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Run a model once."""
    prepared = prepare(model, device, **kwargs)
    with prepared.session:
        return prepared.run(inputs)


def run_node(
    node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, at `opset_version` or the newest. Its outputs' types are inferred, so `outputs_info` is unused."""
    feeds = _by_name([name for name in node.input if name], inputs)
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", [_declare(name, feed) for name, feed in feeds.items()], outputs)
    standard = min(NEWEST_OPSET, defs.onnx_opset_version())
    opsets = {"": standard}
    if node.domain or "opset_version" in kwargs:
        opsets[node.domain] = kwargs.get("opset_version") or _newest_version(node)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
    return run_model(model, feeds, device, **kwargs)


def _newest_version(node: NodeProto) -> int:
    known = defs.has(node.op_type, node.domain)
    return int(defs.get_schema(node.op_type, node.domain).since_version) if known else 1


def _declare(name: str, feed: Any) -> ValueInfoProto:
    if isinstance(feed, list) and feed and all(isinstance(item, np.ndarray) for item in feed):
        return helper.make_tensor_sequence_value_info(name, to_onnx(feed[0].dtype), None)
    return helper.make_empty_tensor_value_info(name)
