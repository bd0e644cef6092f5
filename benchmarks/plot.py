"""Results as a picture: one panel a model, one bar a runner."""

import math
from pathlib import Path

from benchmarks.cases import TITLES
from benchmarks.results import Results, Table
from benchmarks.runners import RUNNERS

COLOURS = {"vkinfer": "#c2410c", "vulkan": "#94a3b8", "cuda": "#4d7c0f"}


def draw(results: Results, path: Path) -> None:
    """Draw the smallest batch at `path`, and each other one beside it, with its size in the name."""
    for number, table in enumerate(results.tables):
        _draw_table(table, results.machine, path.with_stem(f"{path.stem}-batch{table.batch}") if number else path)


def _draw_table(table: Table, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in RUNNERS if name in table.cells]
    columns = min(3, len(table.models))
    rows = math.ceil(len(table.models) / columns)
    figure = Figure(figsize=(3 + 3 * columns, 0.7 + rows * (0.6 + 0.2 * len(names))), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for panel, model in zip(panels, table.models, strict=False):
        times = [table.median(name, model) or 0.0 for name in names]
        cells = [table.cells[name].get(model) for name in names]
        on_device = [table.median(name, model, on_device=True) or 0.0 for name in names]
        labels = [
            " / ".join(f"{ms:.3g}" for ms in pair if ms) or (cell.status if cell else "")
            for *pair, cell in zip(on_device, times, cells, strict=True)
        ]
        colours = [COLOURS[RUNNERS[name].family] for name in names]
        times = list(map(max, times, on_device))
        bars = panel.barh(range(len(names)), times, color=colours, alpha=0.4)
        panel.barh(range(len(names)), on_device, color=colours)
        panel.bar_label(bars, labels, padding=2, fontsize=8)
        panel.set_xlim(0, 1.45 * max(times, default=0) or 1)
        panel.set_xticks([])
        panel.set_yticks(range(len(names)), [RUNNERS[name].title for name in names], fontsize=8)
        panel.set_title(TITLES[model], loc="left", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for unused in panels[len(table.models) :]:
        unused.set_visible(False)
    panels[0].invert_yaxis()
    heading = f"Milliseconds at batch {table.batch}: on the device (dark) / NumPy to NumPy (light)\n{machine}"
    figure.suptitle(heading, fontsize=10, wrap=True)
    figure.savefig(path, dpi=130)
