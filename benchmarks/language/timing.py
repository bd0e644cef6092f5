"""Times one runner on one model. These functions run in that pair's own process."""

import statistics
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Array
from benchmarks.language.architectures import Architecture
from benchmarks.language.runners import Loaded
from benchmarks.runners import Runner
from benchmarks.timing import sample

SETTLING = 8
"""Steps before those that are timed."""

_loaded: list[Loaded] = []


class Task(NamedTuple):
    """A prompt of `context` tokens, or with `steps` so many steps around that length."""

    context: int
    steps: int = 0

    @property
    def name(self) -> str:
        return f"{'decode' if self.steps else 'prefill'} {self.context}"

    @property
    def prompt_length(self) -> int:
        return self.context - (self.steps // 2 + SETTLING if self.steps else 0)


class Round(NamedTuple):
    """Milliseconds for a prompt or for one step, and the logits that followed `tokens`."""

    ms: float
    tokens: list[int]
    logits: Array


def call(module: str, function: str, *arguments: object) -> Any:
    """Call a function of a module here, which the parent need not import."""
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments)


def get_ready(runner: Runner, model: Architecture, folder: Path, tasks: Sequence[Task]) -> dict[str, float]:
    """Load the model and do each task once."""
    _loaded.append(import_module(f"{__package__}.{runner.module}").load(model, folder, **runner.options[0]))
    for task in tasks:
        _round(model, task)
    return _loaded[0].facts()


def measure(model: Architecture, task: Task, seconds: float) -> Round:
    """Return the last round, with the median time of those that fit in `seconds` after a warm-up."""
    rounds: list[Round] = []
    count = len(sample(lambda: rounds.append(_round(model, task)), seconds))
    return rounds[-1]._replace(ms=statistics.median(done.ms for done in rounds[-count:]))


def profile() -> str:
    """Return the kernels of vkinfer's latest step, those of one name together."""
    runner: Any = _loaded[0]
    kernels = runner.profile().kernels
    lines = [f"{len(kernels)} kernels in {kernels[-1].wave + 1} barrier groups", "  count  mean us  total us     GB/s"]
    for name in dict.fromkeys(kernel.name for kernel in kernels):
        alike = [kernel for kernel in kernels if kernel.name == name]
        us, nbytes = 1e6 * sum(kernel.seconds for kernel in alike), sum(kernel.nbytes for kernel in alike)
        lines.append(f"{len(alike):7} {us / len(alike):8.1f} {us:9.1f} {nbytes / max(us, 1e-3) / 1e3:8.0f}  {name}")
    return "\n".join(lines)


def _round(model: Architecture, task: Task) -> Round:
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=task.prompt_length).tolist()
    # vkinfer works a step ahead, so its last token comes early. That one is not timed.
    count = SETTLING + task.steps + 1 if task.steps else 1
    times = [time.perf_counter()]
    for chosen in _loaded[0].generate(list(tokens), count):
        times.append(time.perf_counter())
        tokens.append(chosen.token)
    seconds = (times[-2] - times[SETTLING]) / task.steps if task.steps else times[1] - times[0]
    assert chosen.logits is not None
    return Round(1e3 * seconds, tokens[:-1], chosen.logits().astype(np.float32).ravel())
