"""What a benchmark run found, and its JSON form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal


def save_json(contents: object, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(contents, indent=1), encoding="utf-8")
    partial.replace(path)


@dataclass(frozen=True)
class Cell:
    """One runner on one model. Only a cell whose output was right has times."""

    status: Literal["ok", "wrong", "failed"]
    note: str = ""
    device: str = ""
    error: float | None = None
    median_ms: float | None = None
    on_device_ms: float | None = None
    runs: int = 0


@dataclass(frozen=True)
class Reading:
    """What one probe measured, or why it could not. A wrong output is a failure."""

    values: dict[str, float] = field(default_factory=dict)
    subject: str = ""
    failure: str = ""


@dataclass
class Table:
    """The models at one batch size."""

    batch: int
    models: list[str] = field(default_factory=list)
    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)  # by runner, then by model

    def put(self, runner: str, model: str, cell: Cell) -> None:
        self.cells.setdefault(runner, {})[model] = cell

    def median(self, runner: str, model: str, *, on_device: bool = False) -> float | None:
        """Return the time from NumPy to NumPy, or the time with the inputs and outputs left on the device."""
        cell = self.cells.get(runner, {}).get(model)
        return None if cell is None else cell.on_device_ms if on_device else cell.median_ms

    def fastest(self, runners: Sequence[str], model: str, *, on_device: bool = False) -> float | None:
        return min(filter(None, (self.median(name, model, on_device=on_device) for name in runners)), default=None)


@dataclass
class Results:
    machine: str
    exporter: str
    tables: list[Table] = field(default_factory=list)
    readings: dict[str, Reading] = field(default_factory=dict)  # by probe
    versions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def table(self, batch: int, models: Sequence[str] = ()) -> Table:
        """Return the table of a batch size, which from now on has columns for `models`."""
        if all(table.batch != batch for table in self.tables):
            self.tables = sorted([*self.tables, Table(batch)], key=lambda table: table.batch)
        table = next(table for table in self.tables if table.batch == batch)
        table.models += [model for model in models if model not in table.models]
        return table

    def save(self, path: Path) -> None:
        save_json(asdict(self), path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text(encoding="utf-8"))
        tables = fields.pop("tables")
        readings = {name: Reading(**reading) for name, reading in fields.pop("readings").items()}
        results = cls(**fields, readings=readings)
        for saved in tables:
            table = results.table(saved["batch"], saved["models"])
            for runner, row in saved["cells"].items():
                table.cells[runner] = {model: Cell(**cell) for model, cell in row.items()}
        return results

    def update(self, newer: "Results") -> None:
        """Take every figure of another run, and say in the heading that there was more than one."""
        if newer.exporter != self.exporter:
            raise ValueError("the runs differ in their exporter")
        self.machine += f"; merged with a separate run on {newer.machine}"
        for theirs in newer.tables:
            ours = self.table(theirs.batch, theirs.models)
            for runner, row in theirs.cells.items():
                ours.cells.setdefault(runner, {}).update(row)
        self.readings.update(newer.readings)
        self.versions.update(newer.versions)
        absent = {**self.absent, **newer.absent}
        self.absent = {name: why for name, why in absent.items() if name not in self.versions}
