"""What a run of the language benchmark found, and the outcomes on its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.language.architectures import ARCHITECTURES
from benchmarks.language.runners import RUNNERS
from benchmarks.report import NOTE_LENGTH, markdown_table
from benchmarks.results import Cell, save_json
from benchmarks.targets import Outcome, judged, number

OURS, QUANTISED = "vkinfer-f16", "vkinfer-int4"


@dataclass
class Results:
    machine: str
    tasks: list[str]
    cells: dict[str, dict[str, dict[str, Cell]]] = field(default_factory=dict)  # by model, runner and task
    weights_mb: dict[str, dict[str, float]] = field(default_factory=dict)  # by model and runner
    versions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def cell(self, model: str, runner: str, task: str) -> Cell | None:
        return self.cells.get(model, {}).get(runner, {}).get(task)

    def save(self, path: Path) -> None:
        save_json(asdict(self) | {"outcomes": [outcome._asdict() for outcome in outcomes(self)]}, path)


def outcomes(results: Results) -> Iterator[Outcome]:
    decoding = [task for task in results.tasks if task.startswith("decode")]
    prefills = [task for task in results.tasks if task not in decoding]
    for model in results.cells:
        webgpu, torch = ["webgpu", "webgpu-graph"], ["torch-graph"]
        yield _speed(results, model, "f16 decodes at 5x ORT WebGPU", decoding, OURS, webgpu, 5)
        yield _speed(results, model, "f16 decodes at 0.9x PyTorch", decoding, OURS, torch, 0.9)
        yield _speed(results, model, "f16 prefills at 0.6x PyTorch", prefills, OURS, torch, 0.6)
        if ARCHITECTURES[model].family == "llama":
            yield _speed(results, model, "4-bit decodes faster than f16", decoding, QUANTISED, [OURS], 1)
            yield _memory(results, model)


def _speed(
    results: Results, model: str, claim: str, tasks: Sequence[str], ours: str, peers: Sequence[str], least: float
) -> Outcome:
    target, ratios = f"{ARCHITECTURES[model].title}: {claim}", {}
    for task in tasks:
        mine, *theirs = (results.cell(model, runner, task) for runner in (ours, *peers))
        if mine and not mine.median_ms:
            return judged(target, f"no right result for {task}", False)
        fastest = min((cell.median_ms for cell in theirs if cell and cell.median_ms), default=None)
        if mine and mine.median_ms and fastest:
            ratios[task] = fastest / mine.median_ms
    figure = ", ".join(f"{number(ratio)}x at {task.split()[1]} tokens" for task, ratio in ratios.items())
    met = all(ratio >= least for ratio in ratios.values())
    return Outcome(target, figure) if met and len(ratios) < len(tasks) else judged(target, figure, met)


def _memory(results: Results, model: str) -> Outcome:
    target = f"{ARCHITECTURES[model].title}: 4-bit weights take under 40% of f16's device memory"
    small, large = (results.weights_mb.get(model, {}).get(runner) for runner in (QUANTISED, OURS))
    if not (small and large):
        return Outcome(target)
    return judged(target, f"{small / large:.1%}: {number(small)} MB against {number(large)}", small < 0.4 * large)


def markdown(results: Results) -> str:
    notes = [f"- {name} absent: {reason}" for name, reason in results.absent.items()]
    tables = []
    for model, by_runner in results.cells.items():
        header = [f"{ARCHITECTURES[model].title}: ms (error)", *results.tasks]
        lines = [header, ["---", *["--:"] * len(results.tasks)]]
        for runner, cells in by_runner.items():
            lines.append([RUNNERS[runner].title, *(_shown(cells.get(task)) for task in results.tasks)])
            reasons = dict.fromkeys(cell.note[:NOTE_LENGTH] for cell in cells.values() if cell.note)
            notes += [f"- {runner} ({model}): {reason}" for reason in reasons]
        tables.append(markdown_table(lines))
    heading = f"{results.machine}. {', '.join(dict.fromkeys(results.versions.values()))}."
    summary = markdown_table([["Target", "Measured", "Result"], ["---"] * 3, *outcomes(results)])
    return "\n\n".join(filter(None, [heading, "\n".join(notes), *tables, summary]))


def _shown(cell: Cell | None) -> str:
    if cell is None or cell.median_ms is None:
        return cell.status if cell else ""
    return f"{number(cell.median_ms)} ({cell.error:.0e})"
