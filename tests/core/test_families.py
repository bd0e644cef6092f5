"""The profiles of GPU families, and which device gets which."""

from dataclasses import fields, replace

import pytest

from vkinfer.core.errors import InputError
from vkinfer.core.families import FAULTS, DeviceFacts, family_for, family_names, load_family
from vkinfer.core.families.loading import own_tables
from vkinfer.gpu.vulkan.family import device_family
from vkinfer.gpu.vulkan.physical import physical_devices

AMD, INTEL, NVIDIA, MESA = 0x1002, 0x8086, 0x10DE, 0x10005
SLOW = ("slow_matrix_units",)


def gpu(name, vendor, driver, subgroups, kind="DISCRETE_GPU", dot=False, extensions=()):
    return DeviceFacts(name, kind, vendor, 0, driver, *subgroups, dot, frozenset(extensions))


TURNIP = gpu("Turnip Adreno (TM) 730", 0x5143, 18, (64, 128), "INTEGRATED_GPU", True)
LAVAPIPE = gpu("llvmpipe (LLVM 20.1.8, 256 bits)", MESA, 13, (8, 8), "CPU")
DEVICES = [
    (gpu("NVIDIA H100 80GB HBM3", NVIDIA, 4, (32, 32)), "hopper", ()),
    (gpu("NVIDIA GH200 480GB", NVIDIA, 4, (32, 32)), "hopper", ()),
    (gpu("NVIDIA GeForce RTX 4060", NVIDIA, 4, (32, 32)), "nvidia", ()),
    (gpu("NVIDIA GeForce GTX 1660", NVIDIA, 4, (32, 32)), "nvidia", ()),
    (gpu("NVIDIA GeForce GTX 1080 Ti", NVIDIA, 4, (32, 32)), "nvidia", ("slow_float16",)),
    (gpu("AMD Radeon Graphics (RADV RENOIR)", AMD, 3, (64, 64), "INTEGRATED_GPU"), "gcn", SLOW),
    (gpu("AMD Radeon RX 6800", AMD, 1, (32, 64), extensions=["VK_KHR_cooperative_matrix"]), "rdna2", SLOW),
    (gpu("AMD Radeon Graphics (RADV NAVI31)", AMD, 3, (32, 64), dot=True), "rdna3", ()),
    (gpu("AMD Radeon RX 9070", AMD, 3, (32, 64), dot=True, extensions=["VK_EXT_shader_float8"]), "rdna4", ()),
    (gpu("Intel(R) Iris(R) Xe Graphics (TGL GT2)", INTEL, 6, (8, 32), "INTEGRATED_GPU"), "xe", SLOW),
    (gpu("Intel(R) Arc(tm) Graphics (MTL)", INTEL, 6, (8, 32), "INTEGRATED_GPU"), "xe", SLOW),
    (gpu("Intel(R) Arc(tm) A770M Graphics (DG2)", INTEL, 6, (8, 32)), "arc", SLOW),
    (gpu("Intel(R) Graphics (BMG G21)", INTEL, 6, (16, 32)), "xe2", ()),
    (gpu("Intel(R) Graphics (LNL)", INTEL, 6, (16, 32), "INTEGRATED_GPU"), "xe2", ()),
    (gpu("Apple M3", 0x106B, 14, (4, 32), "INTEGRATED_GPU"), "apple", SLOW),
    (gpu("Apple M1 (G13G A0)", MESA, 26, (32, 32), "INTEGRATED_GPU"), "apple", SLOW),
    (TURNIP, "adreno", ("full_subgroups_crash", *SLOW)),
    (gpu("Adreno (TM) 740", 0x5143, 8, (64, 128), "INTEGRATED_GPU"), "adreno", SLOW),
    (LAVAPIPE, "software", ("short_loops",)),
    (gpu("Mali-G610", 0x13B5, 9, (16, 16), "INTEGRATED_GPU"), "unknown", ()),
]


@pytest.mark.parametrize(("facts", "name", "faults"), DEVICES, ids=[facts.name for facts, _, _ in DEVICES])
def test_a_device_gets_its_family_and_its_drivers_faults(facts, name, faults):
    family = family_for(facts)
    assert (family.name, family.faults) == (name, faults)


def test_a_forced_family_keeps_the_faults_of_the_real_driver():
    assert family_for(TURNIP, "hopper").faults == family_for(TURNIP).faults
    forced = family_for(LAVAPIPE, "xe")
    assert (forced.matmul, forced.faults) == (load_family("xe").matmul, ("short_loops", *SLOW))


def test_the_environment_forces_a_family(device, monkeypatch):
    physical = physical_devices()[device.info.index]
    monkeypatch.setenv("VKINFER_FAMILY", "unknown")
    assert device_family(physical).name == "unknown"
    monkeypatch.setenv("VKINFER_FAMILY", "../hopper")
    with pytest.raises(InputError, match="VKINFER_FAMILY is '../hopper'; it must be one of adreno, apple"):
        device_family(physical)


@pytest.mark.parametrize("name", family_names())
def test_a_profile_names_only_facts_faults_and_cost_terms_that_exist(name):
    own, complete = own_tables(name), load_family("hopper").costs
    assert own.get("faults", {}).keys() <= FAULTS.keys()
    for rule in [*own.get("match", []), *own.get("faults", {}).values()]:
        assert rule.keys() <= {field.name for field in fields(DeviceFacts)}
    terms = {model: terms.keys() for model, terms in load_family(name).costs.items()}
    assert terms == {model: terms.keys() for model, terms in complete.items()}


def test_other_nvidia_cards_take_hoppers_choices_but_are_calibrated():
    hopper, nvidia = load_family("hopper"), load_family("nvidia")
    differing = {field.name for field in fields(hopper) if getattr(hopper, field.name) != getattr(nvidia, field.name)}
    assert differing == {"name", "measured", "float64_slowdown", "matmul", "attention"}
    assert nvidia.matmul == replace(hopper.matmul, bf16x6=(), direct_bf16x6=(), f16x3=())
    assert nvidia.attention == replace(hopper.attention, bf16x6=(), wide_heads_bf16x6=())


@pytest.mark.parametrize(("offered", "size"), [((8, 32), 8), ((16, 32), 16), ((4, 4), 4)])
def test_the_nearest_subgroup_size_stands_in_for_a_missing_one(offered, size):
    assert load_family("xe").subgroup_size(*offered) == size
