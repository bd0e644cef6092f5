"""The steps of a calibration: compile, check, find which probes are short enough, time them, and fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from vkinfer.compiler import Plan
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import tiled_costs
from vkinfer.runtime.calibration import probes
from vkinfer.runtime.calibration.bench import Bench
from vkinfer.runtime.calibration.fit import Sample, fit
from vkinfer.runtime.calibration.probes import MATRIX_UNITS, PLAIN_FLOAT16, PLAIN_FLOAT32, Ladder, Probe, Problem
from vkinfer.runtime.calibration.result import Calibration, ShaderTile, TileFactor, Timing
from vkinfer.runtime.calibration.sampling import Timer, UnsteadyError, roughly, settle

LONGEST_LAUNCH = 0.04
"""A probe is left out if it could take more seconds than this, judged by the one before it. Watchdogs allow 0.5."""
_SATURATED, _LEAST_RANGE = 1e-3, 8
"""Larger problems would show nothing new once the best tile takes this many seconds, and this many times its least."""
_WITNESSES = 3
_WARM_UP_SECONDS = 0.25
_SAMPLE_SECONDS = 4e-4
_SLOWEST_SUBMISSION = 1.5e-3
"""A submission that does next to nothing and takes longer than this has waited for another program."""
_MAX_REPEATS = 128
_STREAMS = 4
_BASIC_RUNS = 8
_SHORTEST = 1e-7
_FULL_GROUP = 256
_AS_FAST_AS_ONE = 1.25
_CLEARLY_SLOWER = 1.1

_Best: TypeAlias = dict[str, tuple[Problem, float]]
"""The least time of each matmul with one kind of arithmetic, by the problem's name."""


class Measurement:
    """`give_way` is called before each submission, and may wait until the device is free."""

    def __init__(self, bench: Bench, traits: Traits, give_way: Callable[[], None] = lambda: None) -> None:
        self._bench, self._traits, self._give_way = bench, traits, give_way
        self._ladders = [ladder for ladder in probes.ladders(traits) if bench.fits(ladder.probes[0].plan)]
        self._tiny = probes.elementwise(4, traits)
        self._stream = probes.elementwise(bench.capacity // 4, traits)

    def compile(self, at_once: int) -> Iterator[tuple[int, int]]:
        """Build the pipelines, and yield how many are done and how many there are."""
        plans = [self._tiny, self._stream, *(ladder.probes[0].plan for ladder in self._ladders)]
        for start in range(0, len(plans), at_once):
            self._bench.compile(plans[start : start + at_once])
            yield min(start + at_once, len(plans)), len(plans)

    def run(self) -> Calibration:
        wrong = {_tile(ladder.probes[0]): None for ladder in self._ladders if not self._is_right(ladder)}
        ladders = [ladder for ladder in self._ladders if _tile(ladder.probes[0]) not in wrong]
        plain = [ladder for ladder in ladders if (ladder.kind, ladder.arithmetic) == ("matmul", PLAIN_FLOAT32)]
        plain = [ladder for ladder in plain if ladder.probes[0].workload.shader == "matmul_fma"]
        if not plain:
            raise UnsupportedError(f"Cannot calibrate: no float32 matmul gives right results on {self._traits.name}.")
        heaviest = max(plain, key=lambda x: (x.probes[0].workload.threads, math.prod(x.probes[0].workload.tile[:2])))
        counts = probes.group_counts(heaviest, self._traits)
        launch, stream, times = self._time(ladders, counts)

        units = _compute_units({probe: times[probe] - launch for probe in counts if probe in times})
        traits = self._traits if self._traits.compute_units_reported else replace(self._traits, compute_units=units)
        bandwidth = 2 * self._bench.capacity / max(stream - launch, stream / 2)
        costs, factors = _fitted(ladders, times, launch, bandwidth, traits)
        best = _best_matmuls(ladders, times)
        return Calibration(
            launch_microseconds=1e6 * launch,
            gigabytes_per_second=bandwidth / 1e9,
            gigaflops={
                arithmetic: max(problem.flops / seconds for problem, seconds in matmuls.values()) / 1e9
                for arithmetic, matmuls in best.items()
                if matmuls
            },
            compute_units=units,
            slow_matrix_units=any(_is_slower(best[MATRIX_UNITS], best[x]) for x in (PLAIN_FLOAT32, PLAIN_FLOAT16)),
            slow_float16=_is_slower(best[PLAIN_FLOAT16], best[PLAIN_FLOAT32]),
            costs=costs,
            factors=factors,
            wrong=tuple(wrong),
            timings=tuple(
                Timing(*_tile(probe), probe.problem.name, round(1e6 * seconds, 2)) for probe, seconds in times.items()
            ),
        )

    def _is_right(self, ladder: Ladder) -> bool:
        self._give_way()
        return self._bench.is_right(ladder.probes[0])

    def _timer(self, plan: Plan, repeats: int = 1) -> Timer:
        timer = self._bench.timer(plan, repeats)

        def run() -> float:
            self._give_way()
            return timer()

        return run

    def _time(self, ladders: Sequence[Ladder], counts: Sequence[Probe]) -> tuple[float, float, dict[Probe, float]]:
        """Return the seconds of an empty launch, of the elementwise kernel, and of each probe that has settled."""
        basics = self._timer(self._tiny), self._timer(self._tiny, _MAX_REPEATS), self._timer(self._stream, _STREAMS)
        spent = 0.0
        while spent < _WARM_UP_SECONDS:  # An idle GPU runs at a fraction of its clocks.
            spent += sum(timer() for timer in basics)
        before = [min(timer() for _ in range(_BASIC_RUNS)) for timer in basics]
        if before[0] > _SLOWEST_SUBMISSION and not self._traits.software:
            raise UnsteadyError

        rough = self._climb([counts], before[0])
        for group in dict.fromkeys(ladder[:2] for ladder in ladders):
            rough |= self._climb([ladder.probes for ladder in ladders if ladder[:2] == group], before[0])
        # Each sample is long enough that the time of the submission itself, which is noisy, is a small part of it.
        wanted = max(_SAMPLE_SECONDS, 8 * min(before[0], _SLOWEST_SUBMISSION))
        repeats = {probe: min(math.ceil(wanted / seconds), _MAX_REPEATS) for probe, seconds in rough.items()}
        totals = settle({probe: self._timer(probe.plan, count) for probe, count in repeats.items()})

        after = [min(timer() for _ in range(_BASIC_RUNS)) for timer in basics]
        one, many, streams = map(min, before, after)
        launch = max((many - one) / (_MAX_REPEATS - 1), _SHORTEST)
        submission = max(one - launch, 0)
        times = {probe: max((total - submission) / repeats[probe], launch) for probe, total in totals.items()}
        return launch, max((streams - submission) / _STREAMS, launch), times

    def _climb(self, ladders: Sequence[Sequence[Probe]], submission: float) -> dict[Probe, float]:
        """Run ever larger probes of ladders that share their problems, and return roughly the seconds of each."""
        by_problem: dict[str, list[tuple[int, Probe]]] = defaultdict(list)
        for index, ladder in enumerate(ladders):
            for probe in ladder:
                by_problem[probe.problem.name].append((index, probe))
        rough: dict[Probe, float] = {}
        seconds_per_flop = [0.0] * len(ladders)
        for rung in sorted(by_problem.values(), key=lambda rung: rung[0][1].problem.flops):
            earlier = len(rough)
            for index, probe in rung:
                if self._bench.fits(probe.plan) and seconds_per_flop[index] * probe.problem.flops <= LONGEST_LAUNCH:
                    rough[probe] = seconds = max(roughly(self._timer(probe.plan)) - submission, _SHORTEST)
                    seconds_per_flop[index] = seconds / probe.problem.flops
            # Another program can make any one time long, so it takes several to end the climb.
            latest = list(rough.values())[min(earlier, len(rough) - _WITNESSES) :]
            if len(rough) > _WITNESSES and min(latest) > max(_SATURATED, _LEAST_RANGE * min(rough.values())):
                break
        return rough


def _tile(probe: Probe) -> ShaderTile:
    return probe.workload.shader, probe.workload.tile


def _compute_units(times: Mapping[Probe, float]) -> int:
    """Find the most workgroups that take about as long as a single one. Small ones share a compute unit."""
    if not times:
        raise UnsteadyError
    limit = _AS_FAST_AS_ONE * min(times.values())
    most = max((probe.workload for probe, seconds in times.items() if seconds <= limit), key=lambda x: x.groups)
    return max(most.groups * min(most.threads, _FULL_GROUP) // _FULL_GROUP, 1)


def _best_matmuls(ladders: Sequence[Ladder], times: Mapping[Probe, float]) -> dict[str, _Best]:
    best: dict[str, _Best] = {arithmetic: {} for arithmetic in (PLAIN_FLOAT32, PLAIN_FLOAT16, MATRIX_UNITS)}
    timed = [(x.arithmetic, probe) for x in ladders if x.kind == "matmul" for probe in x.probes if probe in times]
    for arithmetic, probe in sorted(timed, key=lambda entry: times[entry[1]]):
        best[arithmetic].setdefault(probe.problem.name, (probe.problem, times[probe]))
    return best


def _is_slower(one: _Best, other: _Best) -> bool:
    """Compare the total time of the matmuls that two kinds of arithmetic have both done."""
    both = one.keys() & other.keys()
    return sum(one[name][1] for name in both) > _CLEARLY_SLOWER * sum(other[name][1] for name in both)


def _fitted(
    ladders: Sequence[Ladder], times: Mapping[Probe, float], launch: float, bandwidth: float, traits: Traits
) -> tuple[dict[str, dict[str, float]], tuple[TileFactor, ...]]:
    timed = [probe for ladder in ladders for probe in ladder.probes if probe in times]
    fastest = {probe.problem.root: times[probe] for probe in sorted(timed, key=times.__getitem__, reverse=True)}
    costs, factors = {}, []
    for shader, start in tiled_costs(traits).items():
        own = [probe for probe in timed if probe.workload.shader == shader]
        if not own:
            continue
        # The kernel that adds partial sums reads four bytes for each.
        fixed = {"launch": launch, "second_kernel": launch, "partial": 4 * traits.compute_units / bandwidth}
        start = start._replace(**{term: 1e6 * seconds for term, seconds in fixed.items()})
        samples = [Sample(x.workload, 1e6 * times[x], fastest[x.problem.root] / times[x]) for x in own]
        terms, by_tile = fit(samples, start, traits)
        costs[shader] = terms._asdict()
        factors += [TileFactor(shader, tile, factor) for tile, factor in by_tile.items()]
    return costs, tuple(factors)
