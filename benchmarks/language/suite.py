"""A whole run: write the models and load every runner in parallel, then time one at a time on an idle machine."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Array
from benchmarks.language import timing
from benchmarks.language.architectures import ARCHITECTURES
from benchmarks.language.graphs import write_model
from benchmarks.language.report import OURS, QUANTISED, Results
from benchmarks.language.runners import RUNNERS
from benchmarks.language.timing import Task
from benchmarks.process import CallFailed, Child
from benchmarks.results import Cell
from benchmarks.suite import prepare_environment
from benchmarks.timing import relative_error

WARM_UP_SECONDS = 0.4
"""An idle GPU takes some tenths of a second to raise its clocks."""
WEBGPU_TOLERANCE = 0.15
"""Its float16 rounding costs 7e-2 over sixteen random layers. Unrelated logits are off by more than 1."""


@dataclass(frozen=True)
class Settings:
    cache: Path
    tasks: Sequence[Task]
    seconds: float
    timeout: float
    prepare_timeout: float
    profile: bool
    json: Path | None


class _Model:
    """A model's files, and the process that computes its reference."""

    def __init__(self, name: str, settings: Settings, pool: ThreadPoolExecutor) -> None:
        self.name, self.architecture, self.folder = name, ARCHITECTURES[name], settings.cache / "language" / name
        self.label = f"reference-{name}"
        self.child = Child(settings.cache / "logs" / f"{self.label}.log", {})
        self._timeout = settings.prepare_timeout
        self.written: Future[None] = pool.submit(write_model, self.architecture, self.folder)

    def get_ready(self) -> None:
        self.child.call(timing.call, "pytorch", "prepare_reference", timeout=self._timeout)
        self.written.result()
        self.reference([0, 0])

    def reference(self, tokens: list[int]) -> Array:
        arguments = ("pytorch", "reference_logits", self.architecture, self.folder, tokens)
        logits: Array = self.child.call(timing.call, *arguments, timeout=self._timeout)
        return logits


class _Worker:
    """A process that times one runner on one model."""

    def __init__(self, name: str, model: _Model, settings: Settings, results: Results) -> None:
        self._name, self._runner, self._model = name, RUNNERS[name], model
        self._settings, self._results = settings, results
        self._failure = ""
        self.label = f"{name}-{model.name}"
        self.child = Child(settings.cache / "logs" / f"{self.label}.log", self._runner.environment)

    def get_ready(self) -> None:
        model, results, timeout = self._model, self._results, self._settings.prepare_timeout
        deadline = time.perf_counter() + timeout
        try:
            results.versions[self._name] = self.child.call(timing.call, self._runner.module, "check", timeout=timeout)
        except CallFailed as error:
            results.absent[self._name] = str(error)
            return
        model.written.result()
        arguments = (self._runner, model.architecture, model.folder, self._settings.tasks)
        try:
            facts = self.child.call(timing.get_ready, *arguments, timeout=max(deadline - time.perf_counter(), 0))
        except CallFailed as error:
            self._failure = str(error)
            return
        if "weights_mb" in facts:
            results.weights_mb.setdefault(model.name, {})[self._name] = facts["weights_mb"]

    def time_tasks(self) -> None:
        if self._name in self._results.absent:
            return
        cells = self._results.cells[self._model.name][self._name] = {}
        for task in self._settings.tasks:
            try:
                cell = Cell("failed", self._failure) if self._failure else self._measure(task)
            except CallFailed as error:
                self._failure = str(error)
                cell = Cell("failed", self._failure)
            cells[task.name] = cell
            outcome = f"{cell.median_ms:.3f} ms" if cell.median_ms else f"{cell.status}: {cell.note}"
            print(f"{self._model.name}, {self._name}, {task.name}: {outcome}", flush=True)
            if self._settings.json:
                self._results.save(self._settings.json)

    def _measure(self, task: Task) -> Cell:
        settings = self._settings
        tolerance = WEBGPU_TOLERANCE if self._runner.family == "vulkan" else self._runner.tolerance
        if task == settings.tasks[0]:
            self.child.call(timing.measure, self._model.architecture, task, WARM_UP_SECONDS, timeout=settings.timeout)
        done = self.child.call(
            timing.measure, self._model.architecture, task, settings.seconds, timeout=settings.timeout
        )
        if settings.profile and self._name in (OURS, QUANTISED):
            print(self.child.call(timing.profile, timeout=settings.timeout))
        error = relative_error(done.logits, self._model.reference(done.tokens))
        if error > tolerance:
            return Cell("wrong", f"error {error:.1e} is above {tolerance:.0e}, after {done.ms:.3g} ms")
        return Cell("ok", error=error, median_ms=done.ms)


def run_suite(names: Sequence[str], runners: Sequence[str], settings: Settings, results: Results) -> None:
    """Time each runner on each model. Figures go into `results` as they come."""
    prepare_environment(settings.cache)
    for name in runners:
        if missing := RUNNERS[name].missing_packages():
            results.absent[name] = f"{' and '.join(missing)} not installed"
    results.cells = {name: {} for name in names}
    start = time.perf_counter()
    with ThreadPoolExecutor(len(names) * (len(runners) + 2)) as pool, ExitStack() as stack:
        models = [_Model(name, settings, pool) for name in names]
        present = [name for name in runners if name not in results.absent]
        workers = [_Worker(name, model, settings, results) for name in present for model in models]
        everyone: list[_Model | _Worker] = [*models, *workers]
        for party in everyone:
            stack.enter_context(closing(party.child))
        waiting = {pool.submit(party.get_ready): party.label for party in everyone}
        for ready in as_completed(waiting):
            ready.result()
            print(f"{waiting[ready]}: prepared after {time.perf_counter() - start:.0f} s", flush=True)
        for worker in workers:
            worker.time_tasks()
    print(f"Done after {time.perf_counter() - start:.0f} s. Logs are in {settings.cache / 'logs'}\n", flush=True)
