"""Fixed costs: of a run, of a process's first result, and of an input shape that has no plan yet."""

import statistics
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.cases import Case, make_sentence
from benchmarks.export import cpu_session
from benchmarks.probes.support import one_node_model, require_right
from benchmarks.results import Reading
from benchmarks.runners import Runner
from benchmarks.timing import case_error, relative_error, sample

SEEN_LENGTHS = (12, 40, 100, 230)
NEW_LENGTHS = 20
LONGEST = 256


def one_op(seconds: float) -> Reading:
    import vkinfer

    feeds = {"x": np.random.default_rng(0).standard_normal((1, 1024), np.float32)}
    session = vkinfer.InferenceSession(one_node_model("Relu", feeds["x"]))
    session.run(None, {"x": -feeds["x"]})
    ms = statistics.median(sample(lambda: session.run(None, feeds), seconds))
    require_right(relative_error(session.run(None, feeds)[0], np.maximum(feeds["x"], 0)), 0)
    return Reading({"us": 1e3 * ms}, "Relu on 1,024 floats")


def first_result(runner: Runner, case: Case) -> Reading:
    """From before the library is imported until the output is an array."""
    feeds = case.feeds()
    start = time.perf_counter()
    implementation = runner.implementation()
    output = implementation.load(case, precision=runner.precision, **runner.options[0]).run(feeds)
    seconds = time.perf_counter() - start
    require_right(case_error(output, case), runner.tolerance)
    return Reading({"s": seconds})


def published_minilm() -> Path | None:
    """The model's file, if Hugging Face's cache has it. Nothing is downloaded."""
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(found) if isinstance(found, str) else None


def new_lengths(runner: Runner, file: Path, subject: str) -> Reading:
    import vkinfer
    from vkinfer.gpu import open_device

    session = vkinfer.InferenceSession(file, precision=runner.precision)
    for length in SEEN_LENGTHS:
        session.run(None, make_sentence(length))
    device = open_device(session.device.index)
    built = device.pipelines_built
    unseen = [length for length in range(4, LONGEST + 1) if length not in SEEN_LENGTHS]
    sentences = [make_sentence(int(n)) for n in np.random.default_rng(0).choice(unseen, NEW_LENGTHS, replace=False)]
    outputs, times = [], []
    for feeds in sentences:
        start = time.perf_counter()
        outputs.append(session.run(None, feeds)[0])
        times.append(1e3 * (time.perf_counter() - start))
    built = device.pipelines_built - built

    reference = cpu_session(file)
    for feeds, output in zip(sentences, outputs, strict=True):
        require_right(relative_error(output, reference.run(None, feeds)[0]), runner.tolerance)
    return Reading({"median_ms": statistics.median(times), "worst_ms": max(times), "pipelines": built}, subject)
