"""Checks and times one runner on one model. These functions run in the runner's own process."""

import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.results import Cell
from benchmarks.runners import Runner

WARM_UP_RUNS = 2
LEAST_RUNS = 5


def check_runner(runner: Runner) -> str:
    """Import the runner's library and return its version."""
    return str(runner.implementation().check())


def measure(runner: Runner, case: Case, seconds: float) -> Cell:
    for options in runner.options:
        cell = _measure(runner, options, case, seconds)
        gc.collect()  # frees the model's device memory before the next one loads
        if cell.status == "ok":
            break
    return cell


def relative_error(output: Array, reference: Array) -> float:
    """The largest difference over the reference's largest magnitude; infinite for a wrong shape or a NaN."""
    if np.squeeze(output).shape != np.squeeze(reference).shape:
        return math.inf
    error = float(np.abs(output.reshape(reference.shape) - reference).max() / np.abs(reference).max())
    return math.inf if math.isnan(error) else error


def _measure(runner: Runner, options: Mapping[str, Any], case: Case, seconds: float) -> Cell:
    implementation = runner.implementation()
    feeds, reference = case.feeds(), np.load(case.file("reference.npy"))
    start = time.perf_counter()
    loaded = implementation.load(case, precision=runner.precision, **options)
    output = loaded.run(feeds)
    first_result_s = time.perf_counter() - start

    error = relative_error(output, reference)
    if error <= runner.tolerance:
        times = _sample(lambda: loaded.run(feeds), seconds)
        output = loaded.run(feeds)  # a replay takes another path than a first run
        error = max(error, relative_error(output, reference))
    if math.isinf(error):
        note = f"output of shape {output.shape} is not finite or not {reference.shape}"
        return Cell("wrong", note, loaded.device)
    if error > runner.tolerance:
        return Cell("wrong", f"error {error:.1e} is above {runner.tolerance:.0e}", loaded.device, error)

    notes = [] if options == runner.options[0] else [f"right only with {options}"]
    resident_ms = None
    if loaded.resident:
        try:
            resident_ms = statistics.median(_sample(loaded.resident(feeds), seconds))
        except Exception as failure:  # noqa: BLE001 (the time with transfers still stands)
            traceback.print_exc()
            notes.append(f"no time without transfers: {failure!r:.200}")
    median_ms = statistics.median(times)
    return Cell("ok", "; ".join(notes), loaded.device, error, median_ms, resident_ms, first_result_s, len(times))


def _sample(run: Callable[[], object], seconds: float) -> list[float]:
    """Milliseconds per call, after a warm-up that lets the GPU's clocks rise."""
    _repeat(run, seconds / 2, WARM_UP_RUNS)
    return _repeat(run, seconds, LEAST_RUNS)


def _repeat(run: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times
