"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks.cases import TITLES
from benchmarks.results import Cell, Results, Table
from benchmarks.runners import RUNNERS
from benchmarks.targets import number, outcomes

CUDA_RIVALS = {"float32": "torch-graph-f32", "float16": "torch-compile-f16"}
NOTE_LENGTH = 160


def markdown(results: Results) -> str:
    cells = [cell for table in results.tables for row in table.cells.values() for cell in row.values()]
    devices = {cell.device for cell in cells if cell.device}
    sections = [
        f"{results.machine}. Devices used: {', '.join(sorted(devices)) or 'none named'}.",
        f"Exporter: {results.exporter}. {', '.join(dict.fromkeys(results.versions.values()))}",
        "\n".join(_notes(results)),
        *(section for table in results.tables for section in _batch_tables(table)),
        markdown_table([["Target", "Measured", "Result"], ["---"] * 3, *outcomes(results)]),
    ]
    return "\n\n".join(section for section in sections if section)


def _batch_tables(table: Table) -> Iterator[str]:
    names = [name for name in RUNNERS if name in table.cells]
    batch = f"Batch {table.batch}"
    errors = [[RUNNERS[name].title, *map(_error, _cells(table, name))] for name in names]
    for on_device, manner in [(True, "on the device"), (False, "NumPy to NumPy")]:
        times = [row for name in names for row in _time_row(table, name, on_device)]
        yield _table(table, f"{batch}: ms, {manner}", times, "geomean")
        yield _table(table, f"{batch}: ratio, {manner}", list(_ratio_rows(table, names, on_device)), "geomean")
    yield _table(table, f"{batch}: error over the output's scale", errors)


def _cells(table: Table, name: str) -> list[Cell | None]:
    return [table.cells[name].get(model) for model in table.models]


def _table(table: Table, corner: str, rows: Sequence[Sequence[str]], *extra_columns: str) -> str:
    if not rows:
        return ""
    header = [corner, *(TITLES[model] for model in table.models), *extra_columns]
    return markdown_table([header, ["---", *["--:"] * (len(header) - 1)], *rows])


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean(values: Sequence[float | None], unit: str = "") -> str:
    """The geometric mean, marked when it leaves models out."""
    known = [value for value in values if value is not None]
    if not known:
        return ""
    coverage = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return number(geometric_mean(known)) + unit + coverage


def _time(cell: Cell | None, median: float | None) -> str:
    return number(median) if median else cell.status if cell and cell.status != "ok" else ""


def _error(cell: Cell | None) -> str:
    if cell is None or cell.error is None:
        return cell.status if cell else ""
    return f"{cell.error:.0e}"


def _time_row(table: Table, name: str, on_device: bool) -> Iterator[list[str]]:
    """Yield a runner's times, unless it cannot keep its inputs on the device and those times are wanted."""
    medians = [table.median(name, model, on_device=on_device) for model in table.models]
    if any(medians) or not on_device:
        yield [RUNNERS[name].title, *map(_time, _cells(table, name), medians), _mean(medians)]


def _ratio_rows(table: Table, names: Sequence[str], on_device: bool) -> Iterator[list[str]]:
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
        yield from _ratio_row(table, f"{runner.title}: speed-up over {label}", peers, [name], on_device)
        yield from _ratio_row(table, f"{runner.title}: time over {RUNNERS[rival].title}", [name], [rival], on_device)


def _ratio_row(
    table: Table, title: str, above: Sequence[str], below: Sequence[str], on_device: bool
) -> Iterator[list[str]]:
    """The fastest time of `above` over the fastest of `below`; no row if no model has both."""
    ratios = []
    for model in table.models:
        top, bottom = (table.fastest(side, model, on_device=on_device) for side in (above, below))
        ratios.append(top / bottom if top and bottom else None)
    if any(ratios):
        yield [title, *(f"{number(ratio)}x" if ratio else "" for ratio in ratios), _mean(ratios, "x")]


def _notes(results: Results) -> Iterator[str]:
    """Why runners are absent and cells are empty, with one line for each distinct reason."""
    affected: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reason in results.absent.items():
        affected[f"absent: {reason}"][name] = []
    for table in results.tables:
        for name, row in table.cells.items():
            for model, cell in row.items():
                if cell.note:
                    affected[f"{cell.status}: {cell.note[:NOTE_LENGTH]}"][name].append(f"{model} b{table.batch}")
    for name, reading in results.readings.items():
        if reading.failure:
            affected[f"failed: {reading.failure[:NOTE_LENGTH]}"][name] = []
    for reason, runners in affected.items():
        who = [f"{name} ({', '.join(models)})" if models else name for name, models in runners.items()]
        yield f"- {', '.join(who)} {reason}"
