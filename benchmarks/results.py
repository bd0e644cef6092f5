"""What a benchmark run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Cell:
    """One runner on one model. Only a cell whose output was right has times."""

    status: Literal["ok", "wrong", "failed"]
    note: str = ""
    device: str = ""
    error: float | None = None
    median_ms: float | None = None
    resident_ms: float | None = None
    first_result_s: float | None = None
    runs: int = 0


@dataclass
class Results:
    machine: str
    batch: int
    exporter: str
    models: list[str]
    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)  # by runner, then by model
    versions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def median(self, runner: str, model: str) -> float | None:
        cell = self.cells.get(runner, {}).get(model)
        return cell.median_ms if cell else None

    def save(self, path: Path) -> None:
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text(encoding="utf-8"))
        rows = fields.pop("cells")
        cells = {runner: {model: Cell(**cell) for model, cell in row.items()} for runner, row in rows.items()}
        return cls(**fields, cells=cells)

    def update(self, newer: "Results") -> None:
        """Take every cell of another run, and say in the heading that there was more than one."""
        if (newer.batch, newer.exporter) != (self.batch, self.exporter):
            raise ValueError("the runs differ in batch size or exporter")
        self.machine += f"; merged with a separate run on {newer.machine}"
        self.models += [model for model in newer.models if model not in self.models]
        for runner, row in newer.cells.items():
            self.cells.setdefault(runner, {}).update(row)
        self.versions.update(newer.versions)
        self.absent = {name: why for name, why in {**self.absent, **newer.absent}.items() if name not in self.cells}
