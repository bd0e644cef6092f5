"""Checks and times one runner on one model. These functions run in the runner's own process."""

import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.results import Cell
from benchmarks.runners import Loaded, Runner

MIN_RUNS = 3

_loaded: dict[Case, tuple[Loaded, str]] = {}


def check_runner(runner: Runner) -> str:
    """Import the runner's library and return its version."""
    return str(runner.implementation().check())


def load_ahead(runner: Runner, case: Case) -> bool:
    """Do what may be done while other processes are busy. What fails here is tried again on an idle machine."""
    try:
        if runner.family == "cuda":
            runner.implementation().compile_ahead(case, precision=runner.precision, **runner.options[0])
        else:
            # The activations of large batches would not all fit the device at once.
            _loaded[case] = _load(runner, case, run=case.batch == 1)
    except Exception:  # noqa: BLE001 (`measure` reports it if it happens again)
        traceback.print_exc()
        return False
    return True


def measure(runner: Runner, case: Case, seconds: float) -> Cell:
    try:
        return _measure(runner, case, seconds)
    finally:
        gc.collect()  # frees the model's device memory


def relative_error(output: Array, reference: Array) -> float:
    """The largest difference over the reference's largest magnitude; infinite for a wrong shape or a NaN."""
    if np.squeeze(output).shape != np.squeeze(reference).shape:
        return math.inf
    error = float(np.abs(output.reshape(reference.shape) - reference).max() / np.abs(reference).max())
    return math.inf if math.isnan(error) else error


def case_error(output: Array, case: Case) -> float:
    if case.batch > 1:
        if len(output) != case.batch:
            return math.inf
        output = output[case.checked_rows]
    return relative_error(output, np.load(case.file("reference.npy")))


def sample(run: Callable[[], object], seconds: float) -> list[float]:
    """Milliseconds per call, after a warm-up that lets the GPU's clocks rise."""
    _repeat(run, seconds / 3, 1)
    return _repeat(run, seconds, MIN_RUNS)


def _repeat(run: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def _load(runner: Runner, case: Case, *, run: bool) -> tuple[Loaded, str]:
    """Return the model with the first options that give a right output, or else the last, and a note on them."""
    for options in runner.options:
        loaded = runner.implementation().load(case, precision=runner.precision, **options)
        if not run and len(runner.options) == 1:
            break
        if case_error(loaded.run(case.feeds()), case) <= runner.tolerance:
            break
    return loaded, "" if options == runner.options[0] else f"right only with {options}"


def _measure(runner: Runner, case: Case, seconds: float) -> Cell:
    loaded, remark = _loaded.pop(case) if case in _loaded else _load(runner, case, run=False)
    feeds = case.feeds()
    output = loaded.run(feeds)
    error = case_error(output, case)

    def run() -> None:
        nonlocal output
        output = loaded.run(feeds)

    if error <= runner.tolerance:
        times = sample(run, seconds)
        error = max(error, case_error(output, case))  # a replay takes another path than a first run
    if math.isinf(error):
        return Cell("wrong", f"output of shape {output.shape} is not finite or not the reference's", loaded.device)
    if error > runner.tolerance:
        return Cell("wrong", f"error {error:.1e} is above {runner.tolerance:.0e}", loaded.device, error)

    notes, median_ms, on_device_ms = [remark] if remark else [], statistics.median(times), None
    if loaded.on_device and median_ms < 1e3 * seconds:
        try:
            on_device_ms = statistics.median(sample(loaded.on_device(feeds), seconds))
        except Exception as failure:  # noqa: BLE001 (the time with transfers still stands)
            traceback.print_exc()
            notes.append(f"no time without transfers: {failure!r:.200}")
    return Cell("ok", "; ".join(notes), loaded.device, error, median_ms, on_device_ms, len(times))
