"""The estimate of time by which products and attentions choose their kernels.

Its terms are in `costs.json`, by shader. `python -m benchmarks.costs` fits them to timings; these are Hopper's.
"""

import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import hint, upper_bound
from vkinfer.core.traits import Traits

COSTS_FILE = Path(__file__).with_name("costs.json")

SMALL_PARTIALS = 1 << 19
"""Elements. Any split may leave so many partial sums, and a larger one up to twice its activations."""
MAX_BORROWED_PARTIALS = 1 << 24
"""A split that was chosen for a small problem is not worth more memory than this in a large one."""

P = TypeVar("P", bound=Any)


def hinted(problem: P) -> P:
    """Return a problem with the sizes of the call that is being traced, by which its kernel is chosen."""
    return replace(problem, **{name: hint(value) for name, value in vars(problem).items()})


def borrowable(splits: int, results: int) -> bool:
    """Tell whether a split that was chosen for other sizes will do for so many results."""
    return splits == 1 or splits * upper_bound(results) <= MAX_BORROWED_PARTIALS


def affordable(partials: int, activations: int) -> bool:
    """Tell whether a split's partial sums are in proportion to the tensors that its kernel reads and writes."""
    return partials <= max(SMALL_PARTIALS, 2 * activations)


class Workload(NamedTuple):
    """What one way to run a problem asks of the device. Amounts count elements, or products."""

    shader: str
    groups: int
    threads: int
    registers: int
    steps: int
    """These three are a workgroup's."""
    loads: int
    reads: int
    products: int
    """In each step: from global memory, from shared memory, and the arithmetic."""
    results: int
    """Of a workgroup."""
    partials: int = 0
    """Of the whole problem, for a second kernel to add."""
    gathered: int = 0
    windowed: int = 0
    short_rows: int = 0
    """Those of a step's loads that go element by element, through windows, and in short rows."""
    filled: float = 1
    """The share of `steps` that the average workgroup takes: the last part of a split may be short."""


class Costs(NamedTuple):
    """The terms of `estimate`, in microseconds or as ratios."""

    load: float
    read: float
    product: float
    result: float
    partial: float
    """For each of what `Workload` counts."""
    gathered: float
    windowed: float
    short_rows: float
    """How much more such a load costs."""
    start: float
    step: float
    """The latencies of a workgroup, and of each of its steps."""
    serial: float
    serial_per_128: float
    """The share of its work that a lone workgroup cannot overlap: fixed, and divided by its threads / 128."""
    thread: float
    launch: float
    second_kernel: float


@cache
def fitted() -> dict[str, Costs]:
    """Return each shader's terms."""
    return {shader: Costs(**terms) for shader, terms in json.loads(COSTS_FILE.read_bytes()).items()}


def estimate(work: Workload, traits: Traits, costs: Costs | None = None) -> float:
    """Estimate the microseconds: a blend of one workgroup's latency and a compute unit's whole work."""
    costs = costs or fitted()[work.shader]
    queued = ceil_div(work.groups, traits.compute_units)
    device_array = max(1, min(65536 // min(work.registers, 255 * work.threads), 8))
    awkward = work.gathered * costs.gathered + work.windowed * costs.windowed + work.short_rows * costs.short_rows
    moving = (work.loads + awkward) * costs.load + work.reads * costs.read
    multiplying, ending = work.products * costs.product, work.results * costs.result
    serial = costs.serial + costs.serial_per_128 * 128 / work.threads
    alone = costs.start + work.steps * (costs.step + (moving + multiplying) * serial) + ending * serial
    steps = work.steps * (1 + (queued - 1) * work.filled)
    busy = steps * math.hypot(moving, multiplying) + queued * (ending + work.threads * costs.thread)
    adding = costs.second_kernel + work.partials / traits.compute_units * costs.partial if work.partials else 0
    return costs.launch + math.hypot(ceil_div(queued, device_array) * alone, busy) + adding
