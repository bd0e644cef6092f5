"""Causal masks, windows, soft caps, sinks and per-sequence lengths in each attention kernel."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.attention import TOLERANCES, one_of_each_shader, operands, option_cases
from tests.support.graphs import HOPPER, Counted, assert_close, check, make_engine, normal, plan_of, reference, traced
from tests.support.kernel_choices import always, assert_symbolic, engine_for, shaders
from vkinfer import ops
from vkinfer.kernels.attention import decode, flash_tiling, selection

CASES = list(option_cases(1, 2))


def each_kernel(device, splits, monkeypatch):
    """Yield an engine, a number of queries and the shader that they lead to."""
    for tiling in one_of_each_shader(device.traits):
        yield make_engine(device, half=tiling.coopmat, tuned=always(replace(tiling, splits=splits))), 37, tiling.shader
    monkeypatch.setattr(decode, "MAX_UNSPLIT_KEYS", 16 if splits > 1 else 1024)
    yield make_engine(device, compute_units=128), 3, "attention_decode"


def check_kernel(engine, shader, splits, function, *arrays):
    used = [name for name in shaders(plan_of(function, *arrays, target=engine.target)) if "map" not in name]
    assert used == [shader, *["attention_combine_splits"] * (splits > 1)]
    return check(engine, function, *arrays, tolerance=TOLERANCES[engine.target.half])[0]


@pytest.mark.parametrize(("case", "splits"), [*((case, 1) for case in CASES), (CASES[-1], 3)])
def test_each_option(device, case, splits, monkeypatch):
    for engine, queries, shader in each_kernel(device, splits, monkeypatch):
        function, arrays = option_cases(queries, 150)[case]
        assert np.isfinite(check_kernel(engine, shader, splits, function, *arrays)).all()


def test_all_options_on_every_profile_of_traits(engine):
    function, arrays = option_cases(9, 50, 8)[CASES[-1]]
    check(engine, function, *arrays, tolerance=TOLERANCES[False])


@pytest.mark.parametrize("splits", [1, 3])
def test_a_query_that_sees_no_key_gets_zeros_whatever_the_operands_hold(device, splits, monkeypatch):
    def causal(*arrays):
        return ops.attend(*arrays, causal=True, offset=100, zero_empty_rows=True)

    for engine, queries, shader in each_kernel(device, splits, monkeypatch):
        (q, k, v), mask = operands(queries, 150), normal(queries, 150)
        mask[0, :101], mask[1], mask[2, :90] = -np.inf, -np.inf, -np.inf
        k[0, :, 5], v[1, :, 7] = np.nan, np.inf
        result = check_kernel(engine, shader, splits, causal, q, k, v, mask)
        assert not result[:, :, :2].any()
        assert np.isnan(result[:, :, 2]).all()


def test_tiles_that_no_query_sees_are_not_read(device, monkeypatch):
    def windowed(*arrays):
        return ops.attend(*arrays, causal=True, window=(70, None), offset=300)

    for engine, queries, _ in each_kernel(device, 3, monkeypatch):
        q, k, v = operands(queries, 500)
        (expected,) = reference(windowed, q, k, v)
        v[:, :, :128] = v[:, :, 300 + queries :] = np.nan
        assert_close(traced(engine, windowed)(q, k, v)[0], expected, TOLERANCES[engine.target.half])


@pytest.mark.parametrize("queries", [1, None])
def test_one_plan_serves_any_offset(device, queries):
    def windowed(q, k, v):
        return ops.attend(q, k, v, causal=True, window=(20, None), offset=k.shape[2] - q.shape[2])

    assert_symbolic(make_engine(device), windowed, lambda n: operands(queries or n, 2 * n + 3, 8, 8), 1e-4)


@pytest.mark.parametrize("crosses", [False, True])
def test_a_number_of_tokens_that_comes_from_data(device, crosses):
    def attended(q, k, v, count):
        return ops.attend(q if crosses else first(q, count), first(k, count), first(v, count), causal=True)

    def first(x, count):
        return ops.slice_axis(x, 2, 0, ops.read_size(count, 30))

    run, (q, k, v) = Counted(make_engine(device), attended), operands(30, 30, 8, 8)
    for count in (9, 20, 1, 0, 30):
        (expected,) = reference(lambda *x, n=count: attended(*x, ops.constant(n)), q, k, v)
        assert_close(run(q, k, v, np.int64(count))[0], expected, 1e-4)
    assert run.traces == 1 + crosses


@pytest.mark.parametrize(("head_dim", "value_dim"), [(15, 1), (256, 256)])
def test_odd_and_wide_heads_run_in_a_kernel(either_precision, head_dim, value_dim, monkeypatch):
    monkeypatch.setattr(selection, "MAX_STORED_SCORES", 0)

    def causal(q, k, v, mask):
        return ops.attend(q, k, v, mask, causal=True, offset=16)

    arrays = [*operands(19, 35, head_dim, value_dim), normal(2, 1, 1, 35)]
    used = shaders(plan_of(causal, *arrays, target=either_precision.target))
    assert all(name.startswith(("map", "attention")) for name in used)
    check(either_precision, causal, *arrays, tolerance=TOLERANCES[either_precision.target.half])


@pytest.mark.parametrize("queries", [1, 9])
def test_more_keys_than_a_software_driver_may_loop_over(either_precision, queries):
    def causal(q, k, v):
        return ops.attend(q, k, v, causal=True, offset=40_000 - queries)

    arrays = [normal(1, 1, length, 8, seed=seed) for seed, length in enumerate((queries, 40_000, 40_000))]
    arrays[2] += np.linspace(0, 4, 40_000, dtype=np.float32)[:, None]  # Every split counts towards the mean.
    assert shaders(plan_of(causal, *arrays, target=either_precision.target))[-1] == "attention_combine_splits"
    check(either_precision, causal, *arrays, tolerance=TOLERANCES[either_precision.target.half])


def test_parts_of_the_queries_keep_their_positions(device):
    def causal(q, k, v, lengths):
        return ops.attend(q, k, v, causal=True, window=(280, None), lengths=lengths)

    engine = make_engine(device, max_binding_bytes=4096)
    arrays = [*(normal(1, 1, length, 8, seed=seed) for seed, length in enumerate((300, 100, 100))), np.int32([90])]
    assert shaders(plan_of(causal, *arrays, target=engine.target)).count("attention_fma") > 1
    check(engine, causal, *arrays, tolerance=TOLERANCES[False])


@pytest.mark.parametrize(
    "tiling",
    flash_tiling.listed_tilings(True, HOPPER) + flash_tiling.listed_tilings(False, HOPPER),
    ids=lambda tiling: f"{tiling.shader}-{tiling.queries}-{tiling.keys}-{tiling.workers}",
)
def test_every_tiling_that_fits(device, tiling):
    if device.traits.software:
        pytest.skip("a software driver takes minutes to compile large tiles")
    if (tiling.coopmat and device.traits.matrix_shape is None) or not tiling.fits(64, 64, device.traits):
        pytest.skip("the tiling does not fit the device")
    engine = engine_for(device, tiling)
    for function, arrays in option_cases(270, 400, 64).values():
        check_kernel(engine, tiling.shader, 1, function, *arrays)
