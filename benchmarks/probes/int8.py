"""A network in float32, beside the three forms that onnxruntime's quantiser gives it."""

import logging
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks import graphs
from benchmarks.cases import Feeds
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


def against_float(network: Network, seconds: float) -> Reading:
    import vkinfer
    from vkinfer.measure import weight_bytes

    feeds = {"x": np.random.default_rng(0).standard_normal(network.shape, np.float32)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        files = write_forms(network.build(), feeds, Path(folder))
        expected = {form: cpu_session(file).run(None, feeds)[0] for form, file in files.items()}
        sessions = {form: stack.enter_context(vkinfer.InferenceSession(file)) for form, file in files.items()}
        runs = {form: partial(session.run, None, feeds) for form, session in sessions.items()}
        for run in runs.values():
            run()
        # The GPU's clocks fall while pipelines are built, so the first round may be slow for some forms.
        rounds = [{form: statistics.median(sample(run, seconds)) for form, run in runs.items()} for _ in range(2)]
        for form, run in runs.items():
            ours, theirs = (np.linalg.norm(y - expected["float"]) for y in (run()[0], expected[form]))
            require_right(float(ours), float(max(NOISE_MARGIN * theirs, 1e-4 * np.linalg.norm(expected["float"]))))
        values = {f"{form}_ms": min(times[form] for times in rounds) for form in runs}
        return Reading(values | {f"{form}_mb": weight_bytes(session) / 1e6 for form, session in sessions.items()})
