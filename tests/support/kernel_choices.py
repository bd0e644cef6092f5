"""Helpers for tests that inspect or force the choice of a matmul or attention kernel."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.graphs import HOPPER, Counted, make_engine
from tests.support.plans import constant_storages
from vkinfer.core.graph import digest
from vkinfer.core.traits import Traits

LARGE = Traits("large", False, 132, 49152, 1024, (1024, 1024, 64), max_storage_buffers=32, max_binding_bytes=1 << 31)
LARGE = replace(LARGE, subgroup_size=32, matrix_shape=(16, 16, 16), known_fragments=True, family=HOPPER)
LARGE = replace(LARGE, packed_float16=True, bfloat16_matrices=True)
"""A GPU like NVIDIA's H100, for tests that plan without a device."""


def shaders(plan):
    """The shader of each launch, without its variant."""
    return [launch.shader.partition(".")[0] for launch in plan.launches]


def weights_of(plan):
    """A digest of the plan's only constant, which differs between layouts of the same weights."""
    (weights,) = (storage.constant for storage in constant_storages(plan))
    return digest(weights)


def always(option):
    """A `Target.tuned` that gives every problem this option."""
    return SimpleNamespace(get=lambda problem: option)


def half_engine(device, tuned=None):
    """An engine that multiplies in packed float16. A software driver has no tilings for that, and gets small ones."""
    if not device.traits.packed_float16:
        pytest.skip("the device has no float16 arithmetic")
    family = device.traits.family
    if not family.matmul.half:
        matmul = replace(family.matmul, half=((16, 16, 32, 8, 4, 1),), winograd_half=())
        family = replace(family, matmul=matmul, attention=replace(family.attention, half=((16, 8, 8, 8),)))
    return make_engine(device, half=True, tuned=tuned, matrix_shape=None, known_fragments=False, family=family)


def engine_for(device, tiling):
    """An engine that gives every attention this tiling."""
    if tiling.half:
        return half_engine(device, always(tiling))
    return make_engine(device, half=tiling.coopmat, tuned=always(tiling))


def assert_symbolic(engine, function, operands, tolerance=0, lengths=(9, 10, 11, 12, 13, 2, 7, 32, 33, 64, 130)):
    """Check `function` on `operands(length)` for each length. One exact and one symbolic plan must serve them all."""
    run = Counted(engine, function)
    for length in lengths:
        run.check(*operands(length), tolerance=tolerance)
    assert run.traces == 2


def known_layout_engine(device, tuned=None, **traits):
    """An engine for the shaders that fill cooperative matrices themselves."""
    if not device.traits.known_fragments:
        pytest.skip("the device's fragment layout is not the known one")
    return make_engine(device, half=True, tuned=tuned, family=HOPPER, **traits)
