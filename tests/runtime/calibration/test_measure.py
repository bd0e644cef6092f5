"""Calibrations of simulated GPUs, whose true times are known, and of the kernels that they then choose."""

import json
import math
import statistics
from dataclasses import asdict, replace

import pytest

from tests.support.graphs import HOPPER
from tests.support.simulated_gpu import LARGE_GPU, SimulatedBench, changed
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.families import family_names, load_family
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash_tiling import AttentionProblem
from vkinfer.kernels.base.costs import estimate, tiled_costs
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.kernels.search_space import options
from vkinfer.runtime.calibration import probes
from vkinfer.runtime.calibration.measure import LONGEST_LAUNCH, Measurement
from vkinfer.runtime.calibration.result import Calibration, tiles_of, without_matrix_units
from vkinfer.runtime.calibration.sampling import UnsteadyError

PLAIN_GPU = replace(without_matrix_units(LARGE_GPU), packed_float16=False)
UNREPORTED = {"compute_units": 32, "compute_units_reported": False}


def problems(coopmat):
    """None of these is a probe."""
    for rows in (50, 577, 4000, 30000):
        for columns, size_k in ((96, 64), (768, 3072), (3072, 768)):
            yield MatMulProblem(1, rows, columns, size_k, coopmat, b_k_major=coopmat, allows_coopmat_regs=coopmat)
        yield MatMulProblem(
            1, rows, 192, 9 * 96, coopmat, implicit_gemm=True, taps=9, patches=rows // 4 * (not coopmat)
        )
        side = math.isqrt(rows)
        image = {"images": 1, "height": side, "width": side} if coopmat else {"allows_bf16x6": True}
        yield MatMulProblem(1, side * side, 128, 9 * 192, coopmat, implicit_gemm=True, taps=9, **image)
        yield AttentionProblem(6, min(rows, 2000), min(rows, 2000), 64, 64, coopmat, masked=False)


def regret(traits, truth, coopmat=False):
    """Return the true time of the choices that `traits` make, as a multiple of that of the best choices."""

    def seconds(chooser, problem):
        return estimate(options(problem, chooser)[0].workload(problem, truth), truth)

    return statistics.geometric_mean(seconds(traits, x) / seconds(truth, x) for x in problems(coopmat))


def calibrated(traits, bench):
    return Measurement(bench, probes.widened(traits)).run()


def test_an_unknown_gpu_that_is_hopper_gets_choices_as_good_as_hoppers():
    truth, unknown = replace(LARGE_GPU, family=HOPPER), replace(LARGE_GPU, **UNREPORTED)
    calibration = calibrated(unknown, SimulatedBench(truth))
    traits = Calibration.from_data(json.loads(json.dumps(asdict(calibration)))).applied_to(unknown)
    assert traits == calibration.applied_to(unknown)
    assert (traits.compute_units, traits.matrix_shape, calibration.wrong) == (128, (16, 16, 16), ())
    assert calibration.launch_microseconds == pytest.approx(2.5, rel=0.05)
    assert calibration.gigabytes_per_second == pytest.approx(132 * 20, rel=0.05)
    assert list(calibration.gigaflops) == ["float32", "float16", "matrix units"]
    for coopmat in (False, True):
        assert regret(traits, truth, coopmat) < 1.05 < regret(unknown, truth, coopmat)
    assert calibration.applied_to(LARGE_GPU).compute_units == 132


def test_tiles_that_spill_are_passed_over_and_never_run_for_long():
    spilling = {("matmul_fma", tile): 40 for tile in HOPPER.matmul.fma if tile[0] * tile[1] >= 2048}
    spilling |= {("winograd", tile): 40 for tile in HOPPER.matmul.winograd}
    believed = replace(PLAIN_GPU, family=HOPPER, compute_units=6)
    truth = changed(believed, spilling, load=5, read=20, iteration=3)
    bench = SimulatedBench(truth)
    assert regret(calibrated(believed, bench).applied_to(believed), truth) < 1.05 < 5 < regret(believed, truth)
    assert bench.longest_submission < 2 * LONGEST_LAUNCH


@pytest.fixture
def few_tiles():
    family = HOPPER
    matmul = replace(family.matmul, winograd=(), winograd_half=(), coopmat_regs=(), half=family.matmul.half[:1])
    matmul = replace(matmul, fma=family.matmul.fma[:2], coopmat=family.matmul.coopmat[1:2])
    attention = replace(family.attention, fma=family.attention.fma[:1], half=(), coopmat=(), coopmat_regs=())
    return replace(LARGE_GPU, compute_units=16, family=replace(family, matmul=matmul, attention=attention))


@pytest.mark.parametrize(("slowdown", "used"), [(2, True), (30, False)])
def test_matrix_units_are_used_unless_they_are_slower(few_tiles, slowdown, used):
    traits = calibrated(few_tiles, SimulatedBench(changed(few_tiles, matmul_coopmat=slowdown))).applied_to(few_tiles)
    assert (traits.matrix_shape is not None, traits.known_fragments) == (used, used)


@pytest.mark.parametrize(("slowdown", "used"), [(1, True), (4, False)])
def test_packed_float16_is_used_unless_it_is_slower(few_tiles, slowdown, used):
    plain = without_matrix_units(few_tiles)
    traits = calibrated(plain, SimulatedBench(changed(plain, matmul_half=slowdown))).applied_to(plain)
    assert traits.packed_float16 == used


def test_tiles_that_give_wrong_results_are_dropped(few_tiles):
    matmul = few_tiles.family.matmul
    wrong = [("matmul_fma", matmul.fma[0]), ("matmul_half", matmul.half[0]), ("matmul_coopmat", matmul.coopmat[0])]
    calibration = calibrated(few_tiles, SimulatedBench(few_tiles, wrong=wrong))
    traits = calibration.applied_to(few_tiles)
    assert set(calibration.wrong) == set(wrong)
    assert (traits.family.matmul.fma, traits.matrix_shape, traits.packed_float16) == (matmul.fma[1:], None, False)
    with pytest.raises(UnsupportedError, match="no float32 matmul gives right results"):
        calibrated(few_tiles, SimulatedBench(few_tiles, wrong=[("matmul_fma", tile) for tile in matmul.fma]))


@pytest.mark.parametrize("trouble", [{"interrupted": 1}, {"noise": 20}])
def test_a_device_that_another_program_keeps_busy_is_not_calibrated(few_tiles, trouble):
    with pytest.raises(UnsteadyError, match="busy"):
        calibrated(few_tiles, SimulatedBench(few_tiles, **trouble))


def test_compute_units_are_counted_although_many_runs_are_interrupted(few_tiles):
    truth = replace(without_matrix_units(few_tiles), packed_float16=False, compute_units=96)
    bench = SimulatedBench(truth, interrupted=0.3, noise=0.06)
    measurement = Measurement(bench, replace(truth, **UNREPORTED))
    assert {measurement.run().compute_units for _ in range(8)} == {96}


def test_the_least_device_can_be_calibrated():
    traits = Traits(compute_units=2)
    calibration = calibrated(traits, SimulatedBench(replace(traits, family=HOPPER)))
    assert "matmul_fma" in calibration.costs


@pytest.mark.parametrize("name", family_names())
def test_only_an_unknown_family_tries_other_tiles(name):
    traits = replace(LARGE_GPU, family=load_family(name))
    for shader in tiled_costs(traits):
        added = tiles_of(HOPPER, shader) if name == "unknown" else ()
        assert set(tiles_of(probes.widened(traits).family, shader)) == {*tiles_of(traits.family, shader), *added}
