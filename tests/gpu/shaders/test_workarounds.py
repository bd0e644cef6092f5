"""With its workaround, a kernel gives the right results on a driver that has the fault."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.gpu import faulty_driver as faults
from tests.gpu.support import empty, filled, scale
from tests.support.graphs import HOPPER, check, make_engine, normal, traced, whole
from vkinfer import ops
from vkinfer.gpu.shaders.adapt import module_for
from vkinfer.gpu.shaders.float_controls import with_float_controls, with_plain_sums
from vkinfer.gpu.shaders.manifest import load_shader
from vkinfer.gpu.shaders.specialise import specialise
from vkinfer.gpu.vulkan import loader
from vkinfer.gpu.vulkan.api import vk
from vkinfer.gpu.vulkan.workarounds import FloatControls, Workaround


def with_only(device, *workarounds):
    return device.configured(replace(device.setup, workarounds=frozenset(workarounds)))


def test_float16_rounds_to_nearest_where_packing_truncates(device, monkeypatch):
    faults.require_lavapipe(device)
    faults.install(monkeypatch, faults.truncating_packs)
    x, identity = normal(16, 16), np.eye(16, dtype=np.float32)

    def stored_as_half(*workarounds):
        engine = make_engine(with_only(device, *workarounds), half=True, matrix_shape=None, packed_float16=False)
        return traced(engine, lambda x: ops.matmul(ops.matmul(x, ops.constant(identity)), ops.constant(identity)))(x)[0]

    assert (stored_as_half() != x.astype(np.float16)).mean() > 0.3
    np.testing.assert_array_equal(stored_as_half(Workaround.ROUNDING), x.astype(np.float16))


def test_division_is_right_where_fma_rounds_twice(device, monkeypatch):
    faults.require_lavapipe(device)
    faults.install(monkeypatch, faults.unfused_fma)
    divisors, quotients = whole(2, 20_000, low=1, high=4000)
    divisors[0], quotients[0] = 167, 7
    significands, _ = np.frexp(normal(2, 20_000))
    wide = np.ldexp(significands, whole(2, 20_000, low=-125, high=128, dtype=np.int32))
    a, b = np.hstack(
        [[divisors * quotients, divisors], wide, [[0, 1, np.inf, 1, 3e38], [1, 0, 2, np.inf, 1]]], dtype="f"
    )

    def divide(*workarounds):
        return traced(make_engine(with_only(device, *workarounds), family=HOPPER), lambda a, b: a / b)(a, b)[0]

    assert (divide()[: quotients.size] < quotients).any()
    mended = divide(Workaround.FMA)
    np.testing.assert_array_equal(mended[: quotients.size], quotients)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(mended, a / b, rtol=2**-22, atol=2**-126)


def test_nan_survives_a_driver_that_has_fast_math_by_default(device, monkeypatch):
    faults.require_lavapipe(device)
    faults.install(monkeypatch, faults.fast_math)
    a, b = np.float32([[np.nan, 0, 1], [0, np.nan, 2]])
    assert 0 in traced(make_engine(with_only(device)), ops.maximum)(a, b)[0]
    check(make_engine(device), ops.maximum, a, b)


def modes_of(shader, controls):
    module = faults.Module(with_float_controls(load_shader(shader).code, controls))
    return {tuple(x[1:]) for opcode, x in module.listed if opcode == faults.EXECUTION_MODE and x[1] > 4000}


def test_a_module_declares_only_modes_that_are_offered_for_widths_that_it_uses():
    everything = FloatControls((16, 32, 64), float16_rounding=True, float16_subnormals=True)
    assert modes_of("probe_floats.single", everything) == {(4461, 32)}
    assert modes_of("probe_floats.half", everything) == {(4461, 32), (4461, 16), (4462, 16), (4459, 16)}
    assert modes_of("probe_floats.half", FloatControls((32, 64))) == {(4461, 32)}
    assert modes_of("probe_floats.half", FloatControls()) == set()


def test_without_workarounds_a_module_is_only_specialised(device):
    shader = load_shader("matmul_coopmat_regs.small")
    assert module_for(with_only(device).setup, shader, {0: 128}) == specialise(shader.code, {0: 128})


def precise_operations(code, function):
    """List the opcodes of a function's precise instructions."""
    module, inside, found = faults.Module(code), False, []
    (wanted,) = (x[0] for op, x in module.listed if op == 5 and np.uint32(x[1:]).tobytes().startswith(function))
    for opcode, operands in module.listed:
        inside = operands[1] == wanted if opcode == faults.FUNCTION else inside
        if inside and opcode in (faults.F_ADD, faults.F_SUB, faults.F_MUL) and operands[1] in module.precise:
            found.append(opcode)
    return found


@pytest.mark.parametrize(
    ("shader", "function"),
    [("gemv.subgroups.small", b"centred_values("), ("int8_tiled.dot.small", b"quantize_rounded(")],
)
def test_metal_gets_no_precise_sum_for_each_weight_or_activation(shader, function):
    code = load_shader(shader).code
    assert precise_operations(code, function)
    assert not precise_operations(with_plain_sums(code), function)


def test_sums_that_could_be_fused_stay_precise():
    code = load_shader("probe_floats.single").code
    kept = precise_operations(with_plain_sums(code), b"split_residue(")
    assert kept == precise_operations(code, b"split_residue(") and faults.F_SUB in kept


def test_moltenvk_is_told_not_to_use_fast_math(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(loader, "library_names", lambda: [None])  # The process itself, which always opens.
    loader.open_loader()
    assert os.environ == {"MVK_CONFIG_FAST_MATH_ENABLED": "0"}


def test_on_metal_a_copy_ends_the_encoder_after_each_timestamp(device, monkeypatch):
    source, result = filled(device, np.ones(1 << 14, np.uint32)), empty(device, 4 << 14)
    dispatches = [scale(result, source, factor) for factor in (2, 3)]
    metal, commands = with_only(device, Workaround.TIMESTAMPS), []
    metal.record(dispatches).run()
    with monkeypatch.context() as patch:
        for letter, name in zip("tcd", ("vkCmdWriteTimestamp", "vkCmdCopyBuffer", "vkCmdDispatch"), strict=True):
            real = getattr(vk, name)
            patch.setattr(vk, name, lambda *x, letter=letter, real=real: commands.append(letter) or real(*x))
        recording = metal.record(dispatches, timestamps=True)
    assert "".join(commands).endswith("tcdtc" * 2)
    for _ in range(2):
        recording.run()
    assert len(recording.timings()) == 2 and min(recording.timings()) > 0
    assert (device.download(result).view(np.uint32) == 3).all()
