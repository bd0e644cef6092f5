"""Networks in float32, beside the three forms that onnxruntime's quantiser gives them."""

import logging
import statistics
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks import graphs
from benchmarks.cases import Array, Feeds
from benchmarks.export import cpu_session
from benchmarks.probes.support import require_right
from benchmarks.results import Reading
from benchmarks.timing import sample

FORMS = ("dynamic", "QOperator", "QDQ")
NOISE_MARGIN = 1.5
"""One flipped rounding grows layer by layer, so an output is judged by its distance from the float model's: that may
be this many times onnxruntime's."""


class Network(NamedTuple):
    title: str
    build: Callable[[], Any]
    shape: tuple[int, ...]


NETWORKS = {
    "encoder": Network("MiniLM's layers on 128 tokens", graphs.encoder, (1, 128, 384)),
    "resnet18": Network("ResNet-18", graphs.resnet, (1, 3, 224, 224)),
    "mobilenet": Network("MobileNetV2", graphs.mobilenet, (1, 3, 224, 224)),
}


def write_forms(model: Any, feeds: Feeds, folder: Path) -> dict[str, Path]:
    """Save a model as "float" and in each of `FORMS`, with the quantiser's defaults, calibrated on `feeds`."""
    import onnx
    from onnxruntime import quantization

    files = {form: folder / f"{form}.onnx" for form in ("float", *FORMS)}
    onnx.save(model, files["float"])
    logging.disable(logging.WARNING)  # Its advice goes to the root logger.
    try:
        # onnxruntime has long had ConvInteger only for unsigned weights.
        convolves = any(node.op_type == "Conv" for node in model.graph.node)
        weight_type = quantization.QuantType["QUInt8" if convolves else "QInt8"]
        quantization.quantize_dynamic(files["float"], files["dynamic"], weight_type=weight_type)
        for form in FORMS[1:]:
            reader = SimpleNamespace(get_next=partial(next, iter([feeds]), None))
            quantization.quantize_static(files["float"], files[form], reader, quantization.QuantFormat[form])
    finally:
        logging.disable(logging.NOTSET)
    return files


class _Loaded(NamedTuple):
    session: Any
    run: Callable[[], Any]
    expected: Array


def _load(file: Path, feeds: Feeds) -> _Loaded:
    import vkinfer

    session = vkinfer.InferenceSession(file)
    session.run(None, feeds)
    return _Loaded(session, partial(session.run, None, feeds), cpu_session(file).run(None, feeds)[0])


def against_float(seconds: float, networks: Mapping[str, Network] = NETWORKS) -> Reading:

    pending: dict[tuple[str, str], Future[_Loaded]] = {}
    # Pipelines are built while the next network is being quantised.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ThreadPoolExecutor(4) as pool:
        for name, network in networks.items():
            feeds = {"x": np.random.default_rng(0).standard_normal(network.shape, np.float32)}
            files = write_forms(network.build(), feeds, Path(tempfile.mkdtemp(dir=folder)))
            pending |= {(name, form): pool.submit(_load, file, feeds) for form, file in files.items()}
    loaded = {key: future.result() for key, future in pending.items()}
    # The GPU's clocks fall while it waits for pipelines, so the first round may be slow for some forms.
    rounds = [{key: statistics.median(sample(x.run, seconds / 4)) for key, x in loaded.items()} for _ in range(2)]
    values = {}
    for (name, form), (session, run, expected) in loaded.items():
        exact = loaded[name, "float"].expected
        ours, theirs = (float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for y in (run()[0], expected))
        require_right(ours, 1e-4 if form == "float" else NOISE_MARGIN * theirs)
        values[f"{name}_{form}_ms"] = min(times[name, form] for times in rounds)
        values[f"{name}_{form}_mb"] = session.runner.engine.weights.uploaded_bytes / 1e6
    return Reading(values)
