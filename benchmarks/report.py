"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks.cases import TITLES
from benchmarks.results import Cell, Results
from benchmarks.runners import RUNNERS

CUDA_RIVALS = {"float32": "torch-graph-f32", "float16": "torch-compile-f16"}
NOTE_LENGTH = 160


def markdown(results: Results) -> str:
    names = [name for name in RUNNERS if name in results.cells]
    devices = {cell.device for row in results.cells.values() for cell in row.values() if cell.device}
    first_results = [[RUNNERS[name].title, *map(_first_result, _cells(results, name))] for name in names]
    sections = [
        f"{results.machine}. Devices used: {', '.join(sorted(devices)) or 'none named'}.",
        f"Batch {results.batch}, {results.exporter} exporter. {', '.join(dict.fromkeys(results.versions.values()))}.",
        "\n".join(_notes(results)),
        _table(results, "Seconds to first result (error)", first_results),
        _table(results, "Median ms (without transfers)", [_time_row(results, name) for name in names], "geomean"),
        _table(results, "Ratio, NumPy to NumPy", list(_ratio_rows(results, names)), "geomean"),
    ]
    return "\n\n".join(section for section in sections if section)


def _cells(results: Results, name: str) -> list[Cell | None]:
    return [results.cells[name].get(model) for model in results.models]


def _table(results: Results, corner: str, rows: Sequence[Sequence[str]], *extra_columns: str) -> str:
    if not rows:
        return ""
    header = [corner, *(TITLES[model] for model in results.models), *extra_columns]
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _mean(values: Sequence[float | None], unit: str = "") -> str:
    """The geometric mean, marked when it leaves models out."""
    known = [value for value in values if value is not None]
    if not known:
        return ""
    coverage = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return _number(geometric_mean(known)) + unit + coverage


def _time(cell: Cell | None) -> str:
    if cell is None or cell.median_ms is None:
        return cell.status if cell else ""
    return _number(cell.median_ms) + (f" ({_number(cell.resident_ms)})" if cell.resident_ms else "")


def _first_result(cell: Cell | None) -> str:
    if cell is None or cell.first_result_s is None:
        return cell.status if cell else ""
    return f"{cell.first_result_s:.2f} ({cell.error:.0e})"


def _time_row(results: Results, name: str) -> list[str]:
    medians = [results.median(name, model) for model in results.models]
    return [RUNNERS[name].title, *map(_time, _cells(results, name)), _mean(medians)]


def _ratio_rows(results: Results, names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        runner = RUNNERS[name]
        if runner.family != "vkinfer":
            continue
        peers = [peer for peer in names if RUNNERS[peer].family == "vulkan"]
        label = "fastest Vulkan peer"
        if runner.precision == "float32":
            peers = [peer for peer in peers if RUNNERS[peer].precision == "float32"]
            label = "fastest f32 Vulkan peer"
        rival = CUDA_RIVALS[runner.precision]
        yield from _ratio_row(results, f"{runner.title}: speed-up over {label}", peers, [name])
        yield from _ratio_row(results, f"{runner.title}: time over {RUNNERS[rival].title}", [name], [rival])


def _ratio_row(results: Results, title: str, above: Sequence[str], below: Sequence[str]) -> Iterator[list[str]]:
    """The fastest time of `above` over the fastest of `below`; no row if no model has both."""
    ratios = []
    for model in results.models:
        top, bottom = _fastest(results, above, model), _fastest(results, below, model)
        ratios.append(top / bottom if top and bottom else None)
    if any(ratios):
        yield [title, *(f"{_number(ratio)}x" if ratio else "" for ratio in ratios), _mean(ratios, "x")]


def _fastest(results: Results, names: Sequence[str], model: str) -> float | None:
    return min(filter(None, (results.median(name, model) for name in names)), default=None)


def _notes(results: Results) -> Iterator[str]:
    """Why runners are absent and cells are empty, with one line for each distinct reason."""
    affected: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reason in results.absent.items():
        affected[f"absent: {reason}"][name] = []
    for name, row in results.cells.items():
        for model, cell in row.items():
            if cell.note:
                affected[f"{cell.status}: {cell.note[:NOTE_LENGTH]}"][name].append(model)
    for reason, runners in affected.items():
        who = [f"{name} ({', '.join(models)})" if models else name for name, models in runners.items()]
        yield f"- {', '.join(who)} {reason}"
