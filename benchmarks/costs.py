"""Fits the cost model by which matmuls, convolutions and attentions choose their kernels.

python -m benchmarks.costs sweep timings.json    on the GPU, in under a minute
python -m benchmarks.costs fit timings.json      anywhere; rewrites the costs in the profile of that GPU's family
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.launches import Bench
from vkinfer import ops
from vkinfer.compiler import Plan, compile_graph
from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.families import family_file, load_family
from vkinfer.core.graph import Value, placeholder
from vkinfer.core.traits import Traits
from vkinfer.gpu import open_device
from vkinfer.kernels.base.costs import Costs, Workload, estimate, tiled_costs
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.gemv_configs import GemvProblem
from vkinfer.kernels.search_space import options

_TRANSFORMERS = [(19, 384), (128, 768), (197, 768), (512, 1024), (1500, 384), (4096, 768), (6304, 768)]
_BOTTLENECKS = [(batch * (3584 // width) ** 2, width) for batch in (1, 32) for width in (64, 128, 256, 512)]
# M, N and K.
MATMULS = [
    *((rows, n * width, k * width) for rows, width in _TRANSFORMERS for n, k in [(3, 1), (1, 1), (4, 1), (1, 4)]),
    *((rows, n * width, k * width) for rows, width in _BOTTLENECKS for n, k in [(4, 1), (1, 4)]),
    *[(1, 1000, 2048), (32, 1000, 1280), (12544, 96, 16), (3136, 24, 144), (784, 192, 32), (196, 96, 576)],
    *[(49, 960, 160), (49, 320, 960), (3025, 16, 128), (169, 1000, 512), (401408, 16, 32), (25088, 32, 192)],
    *((side**2 * 2, 20480 // side, k * 20480 // side) for side in (16, 32, 64) for k in (1, 4)),
    *[(512, 3840, 1280), (2048, 1920, 640), (196, 64, 384), (196, 384, 1536), (196, 1536, 384), (784, 192, 768)],
    (4096, 4096, 4096),
]
# Batch, side, channels, filters and stride, of 3 x 3 windows.
CONVOLUTIONS = [
    *((batch, 3584 // width, width, width, 1) for batch in (1, 32) for width in (64, 128, 256, 512)),
    *((1, 16384 // width, k * width, width, 1) for width in (32, 64, 128, 256) for k in (1, 2)),
    *[(1, 32, 512, 512, 1), (1, 55, 16, 64, 1), (1, 27, 32, 128, 1), (1, 13, 64, 256, 1), (32, 27, 32, 128, 1)],
    *[(1, 512, 128, 128, 1), (1, 256, 160, 32, 1), (1, 1024, 64, 64, 1), (2, 64, 320, 320, 1), (2, 16, 1280, 1280, 1)],
    *[(1, 56, 128, 128, 2), (32, 28, 256, 256, 2), (1, 224, 3, 32, 2), (1, 512, 3, 32, 1)],
    *[(2, 32, 640, 640, 1), (2, 64, 960, 320, 1), (2, 32, 1920, 640, 1), (1, 64, 512, 512, 1)],
]
# Batches, queries, keys, the head size, and whether there is a mask.
ATTENTIONS = [
    *[(6, 1500, 1500, 64, False), (12, 197, 197, 64, False), (48, 197, 197, 64, False), (384, 197, 197, 64, False)],
    *[(12, 128, 128, 64, True), (384, 128, 128, 64, True), (12, 512, 512, 64, True), (12, 577, 577, 64, False)],
    *[(12, 19, 19, 32, True), (12, 100, 100, 32, True), (12, 256, 256, 32, True), (192, 49, 49, 32, True)],
    *[(16, 1024, 1024, 128, True), (16, 1, 512, 128, True), (8, 1, 2048, 64, False), (8, 4096, 77, 64, False)],
    *[(16, 4096, 4096, 40, False), (16, 1024, 1024, 80, False), (4, 4096, 4096, 64, True), (300, 196, 196, 64, True)],
    *[(1, 256, 256, 512, False), (1, 1024, 1024, 512, False), (1, 4096, 4096, 512, False), (4, 600, 600, 384, False)],
]
MAX_OPTIONS_PER_SHADER = 18


class Timing(NamedTuple):
    workload: Workload
    microseconds: float


def _graphs(dtype: DType) -> Iterator[Value]:
    def weights(*shape: int) -> Value:
        return ops.constant(np.zeros(shape, dtype))

    for rows, columns, size_k in MATMULS:
        yield ops.relu(ops.matmul(placeholder(dtype, (rows, size_k)), weights(size_k, columns)) + weights(columns))
    for batch, side, channels, filters, stride in CONVOLUTIONS:
        x = ops.move_axis(placeholder(dtype, (batch, side, side, channels)), -1, 1)
        window = ops.Window((3, 3), (stride, stride), (1, 1), (1, 1), (1, 1))
        yield ops.relu(ops.move_axis(ops.conv(x, weights(filters, channels, 3, 3), window), 1, -1) + weights(filters))
    for batches, queries, keys, head_dim, masked in ATTENTIONS:
        q, k, v = (placeholder(dtype, (batches, length, head_dim)) for length in (queries, keys, keys))
        scores = ops.matmul(q, ops.move_axis(k, -1, -2)) * head_dim**-0.5
        yield ops.matmul(ops.softmax(scores + placeholder(dtype, (queries, keys)) if masked else scores), v)


def problems_to_time(traits: Traits) -> Iterator[tuple[Value, Target]]:
    """List each graph in float32, for matrix units, and for packed float16 arithmetic, where the device has those."""
    targets = [(FLOAT32, Target(traits))]
    if traits.matrix_shape:
        targets.append((FLOAT16, Target(traits)))
    if traits.packed_float16:
        targets.append((FLOAT16, Target(replace(traits, matrix_shape=None, known_fragments=False), half=True)))
    return ((root, target) for dtype, target in targets for root in _graphs(dtype))


def plans_to_time(root: Value, target: Target) -> Iterator[tuple[Workload, Plan]]:
    """Plan a graph of one problem once for each option to time: those of each shader with the lowest estimates."""
    choices = [launch.cost.choice for launch in compile_graph([root], target).launches]
    problems = {choice.problem for choice in choices if choice}
    if len(problems) != 1:  # The attention was not fused into one kernel.
        return
    problem, taken = problems.pop(), []
    if isinstance(problem, GemvProblem):  # GEMV has a cost model of its own.
        return
    candidates: Sequence[Any] = options(problem, target.traits)
    for option in candidates:
        workload = option.workload(problem, target.traits)
        taken.append(workload.shader)
        if taken.count(workload.shader) <= MAX_OPTIONS_PER_SHADER:
            yield workload, compile_graph([root], replace(target, tuned={problem: option}))


def sweep(file: Path) -> None:
    """Time the options of every problem on the GPU, and write the timings to `file`."""
    bench = Bench(open_device())
    traits = bench.device.traits
    problems = [list(plans_to_time(root, target)) for root, target in problems_to_time(traits)]
    bench.prepare([plan for candidates in problems for _, plan in candidates])
    timings = [
        [Timing(workload, bench.microseconds(plan)) for workload, plan in candidates]
        for candidates in problems
        if candidates
    ]
    device = {"name": traits.name, "family": traits.family.name, "compute_units": traits.compute_units}
    file.write_text(json.dumps(device | {"timings": timings}))


def fit_shader(shader: str, problems: Sequence[Sequence[Timing]], traits: Traits) -> Costs:
    """Fit one shader's coefficients to the logarithms of its times.

    Fast options have the most weight. An error that all the options of a problem share counts for less, because it does
    not change their ranking.
    """
    from scipy.optimize import least_squares

    before = tiled_costs(traits)[shader]
    terms = [term for term, value in before._asdict().items() if value]  # A term of zero stays so.
    start = np.log([getattr(before, term) for term in terms])
    groups = []
    for timings in problems:
        if own := [timing for timing in timings if timing.workload.shader == shader]:
            times = np.array([timing.microseconds for timing in own])
            groups.append(([timing.workload for timing in own], times, (times.min() / times) ** 2))

    def residuals(logs: Any) -> Any:
        costs, parts = before._replace(**dict(zip(terms, np.exp(logs).tolist(), strict=True))), [0.01 * (logs - start)]
        for workloads, times, weights in groups:
            errors = np.log([estimate(workload, traits, costs) for workload in workloads] / times)
            parts.append((errors - 0.3 * np.average(errors, weights=weights)) * weights)
        return np.concatenate(parts)

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.1).x
    return before._replace(**{term: float(f"{value:.3g}") for term, value in zip(terms, np.exp(logs), strict=True)})


def regrets(problems: Sequence[Sequence[Timing]], traits: Traits, costs: dict[str, Costs]) -> list[float]:
    """Return for each problem the time of the option that these costs choose, divided by that of the fastest."""
    return [
        min(timings, key=lambda timing: estimate(timing.workload, traits, costs[timing.workload.shader])).microseconds
        / min(timing.microseconds for timing in timings)
        for timings in problems
    ]


def fit(file: Path) -> None:
    """Fit every shader that has timings in `file`, and rewrite its costs in the family's profile."""
    stored = json.loads(file.read_text())
    traits = Traits(stored["name"], compute_units=stored["compute_units"], family=load_family(stored["family"]))
    problems = [
        [Timing(Workload._make([*counts, tuple(tile)]), time) for (*counts, tile), time in timings]
        for timings in stored["timings"]
    ]
    timed = {timing.workload.shader for timings in problems for timing in timings}
    fitted = {shader: fit_shader(shader, problems, traits) for shader in sorted(timed)}
    for name, coefficients in (("before", tiled_costs(traits)), ("after", fitted)):
        ratios = regrets(problems, traits, coefficients)
        print(f"{name}: chosen over fastest, mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")
    profile = family_file(traits.family.name)
    profile.write_text(with_costs(profile.read_text(encoding="utf-8"), fitted), encoding="utf-8")


def with_costs(profile: str, costs: dict[str, Costs]) -> str:
    """Return the text of a profile with these shaders' tables replaced or added. All else stays as it is written."""
    for shader, coefficients in costs.items():
        table = f"[costs.{shader}]\n" + "".join(f"{term} = {value}\n" for term, value in coefficients._asdict().items())
        profile, found = re.subn(rf"^\[costs\.{shader}\]\n(.+\n)*", table, profile, flags=re.MULTILINE)
        profile += "" if found else f"\n{table}"
    return profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["sweep", "fit"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    (sweep if arguments.step == "sweep" else fit)(arguments.file)


if __name__ == "__main__":
    main()
