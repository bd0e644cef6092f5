"""A whole run: prepare in parallel, then time one runner on one model at a time."""

import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.prepare import EVERY_RUNNER_NEEDS, prepare
from benchmarks.process import CallFailed, Child
from benchmarks.results import Cell, Results
from benchmarks.runners import RUNNERS
from benchmarks.timing import check_runner, measure


@dataclass(frozen=True)
class Settings:
    seconds: float
    jobs: int
    timeout: float
    prepare_timeout: float
    json: Path | None


def run_suite(cases: Sequence[Case], names: Sequence[str], settings: Settings) -> Results:
    first = cases[0]
    results = Results(describe_machine(), first.batch, first.exporter, [case.model for case in cases])
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # Dawn's adapter search wants it set
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(first.cache / "inductor")
    with ExitStack() as stack:
        children = {}
        for name in names:
            if missing := RUNNERS[name].missing_packages():
                results.absent[name] = f"{' and '.join(missing)} not installed"
            else:
                child = Child(first.cache / "logs" / f"{name}.log", RUNNERS[name].environment)
                children[name] = stack.enter_context(closing(child))
        failures = _get_ready(cases, children, settings, results)
        for name, child in children.items():
            if name not in results.absent:
                _time_runner(name, child, cases, failures, settings, results)
            child.close()
    if settings.json:
        results.save(settings.json)
    return results


def _get_ready(
    cases: Sequence[Case], children: dict[str, Child], settings: Settings, results: Results
) -> dict[tuple[str, str], str]:
    """Prepare the files while every runner's process imports its library. Those processes then sit idle."""
    with ThreadPoolExecutor(settings.jobs) as pool:
        checks = {
            name: pool.submit(child.call, check_runner, RUNNERS[name], timeout=settings.prepare_timeout)
            for name, child in children.items()
        }
        steps = {step for name in children for step in RUNNERS[name].steps}
        failures = prepare(cases, steps, settings.jobs, settings.prepare_timeout)
    for name, check in checks.items():
        try:
            results.versions[name] = check.result()
        except CallFailed as error:
            results.absent[name] = str(error)
    return failures


def _time_runner(
    name: str,
    child: Child,
    cases: Sequence[Case],
    failures: dict[tuple[str, str], str],
    settings: Settings,
    results: Results,
) -> None:
    runner = RUNNERS[name]
    row = results.cells[name] = {}
    start = time.perf_counter()
    for case in cases:
        failed = [step for step in (*EVERY_RUNNER_NEEDS, *runner.steps) if (case.model, step) in failures]
        if failed:
            row[case.model] = Cell("failed", f"{failed[0]} step: {failures[case.model, failed[0]]}")
        else:
            try:
                row[case.model] = child.call(measure, runner, case, settings.seconds, timeout=settings.timeout)
            except CallFailed as error:
                row[case.model] = Cell("failed", str(error))
        if settings.json:
            results.save(settings.json)
    outcomes = [f"{model} {f'{cell.median_ms:.3g}' if cell.median_ms else cell.status}" for model, cell in row.items()]
    print(f"{name} ({time.perf_counter() - start:.0f} s): {', '.join(outcomes)}", flush=True)


def describe_machine() -> str:
    """The card and its driver where the vendor's tool names them, and the host. Runners add the device they used."""
    host = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return host
    card, _, driver = listing.partition("\n")[0].rpartition(", ")
    return f"{card}, driver {driver}, {host}"
