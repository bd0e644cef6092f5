"""Which optional features to enable on a device, and the traits that kernels may then rely on."""

import math
import os
from dataclasses import dataclass

from vkinfer.core.families import UNKNOWN, Family
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.traits import Traits
from vkinfer.gpu.vulkan.api import Handle, chain, check, instance_function, query_list, struct, vk
from vkinfer.gpu.vulkan.family import device_family
from vkinfer.gpu.vulkan.instance import get_instance
from vkinfer.gpu.vulkan.physical import PhysicalDevice
from vkinfer.gpu.vulkan.statistics import reports_spills
from vkinfer.gpu.vulkan.workarounds import (
    FLOAT_CONTROLS,
    FloatControls,
    Workaround,
    float_controls,
    initial_workarounds,
)

BINDING_GRANULE = 16
"""Bound ranges are rounded up to this, so that a shader may load the whole vector that holds a tensor's last byte."""

_PREFERRED_COOPMAT_SHAPE = (16, 16, 16)
_ESTIMATED_COMPUTE_UNITS = {"DISCRETE_GPU": 32, "VIRTUAL_GPU": 32, "INTEGRATED_GPU": 8, "OTHER": 8}
HOST_MEMORY = "VK_EXT_external_memory_host"
_WITHOUT_FEATURES = ("VK_EXT_memory_budget", "VK_KHR_portability_subset", HOST_MEMORY, FLOAT_CONTROLS)
_APPLE = 0x106B
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"


@dataclass(frozen=True)
class Feature:
    """Members of the struct VkPhysicalDevice<struct>, which `extension` defines."""

    extension: str
    struct: str
    members: tuple[str, ...]

    def is_on(self, physical: PhysicalDevice) -> bool:
        found = physical.features(self.struct, self.extension)
        return all(getattr(found, member) for member in self.members)


_FULL_SUBGROUPS = Feature(_SIZE_CONTROL, "SubgroupSizeControlFeatures", ("subgroupSizeControl", "computeFullSubgroups"))
_FLOAT16 = Feature("VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features", ("shaderFloat16",))
_COOPMAT_FEATURES = (
    Feature("VK_KHR_cooperative_matrix", "CooperativeMatrixFeaturesKHR", ("cooperativeMatrix",)),
    Feature(
        "VK_KHR_vulkan_memory_model", "VulkanMemoryModelFeatures", ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
    ),
    _FLOAT16,
    Feature("VK_KHR_16bit_storage", "16BitStorageFeatures", ("storageBuffer16BitAccess",)),
)
_INTEGER_DOT = Feature(
    "VK_KHR_shader_integer_dot_product", "ShaderIntegerDotProductFeatures", ("shaderIntegerDotProduct",)
)
_INT8 = Feature("VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features", ("shaderFloat16", "shaderInt8"))
# The members are shaderBFloat16Type and shaderBFloat16CooperativeMatrix; see `_NEWER_STRUCTS` in api.py.
_BFLOAT16 = Feature(
    "VK_KHR_shader_bfloat16",
    "ShaderBfloat16FeaturesKHR",
    ("vulkanMemoryModel", "vulkanMemoryModelAvailabilityVisibilityChains"),
)
_COMPONENT_TYPES = {"float16": 0, "float32": 1, "int8": 3, "int32": 5, "bfloat16": 1000141000}
"""The values of VkComponentTypeKHR."""
STATISTICS = Feature(
    "VK_KHR_pipeline_executable_properties", "PipelineExecutablePropertiesFeaturesKHR", ("pipelineExecutableInfo",)
)
_WHERE_PRESENT = (
    _INTEGER_DOT,
    # SPIR-V 1.6 gives specialised workgroup sizes as LocalSizeId.
    Feature("VK_KHR_maintenance4", "Maintenance4Features", ("maintenance4",)),
    Feature(
        "VK_KHR_shader_subgroup_extended_types", "ShaderSubgroupExtendedTypesFeatures", ("shaderSubgroupExtendedTypes",)
    ),
)


@dataclass(frozen=True)
class Setup:
    """The features to enable on a device, and the traits that result."""

    traits: Traits
    features: tuple[Feature, ...]
    requires_subgroup_size: bool
    """Whether a pipeline must ask for the subgroup size in `traits`."""
    float_controls: FloatControls
    workarounds: frozenset[Workaround]


def _chooses_subgroup_size(control: Handle) -> bool:
    several = control.minSubgroupSize != control.maxSubgroupSize
    return bool(several and control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)


def _subgroup_size(physical: PhysicalDevice, control: Handle, family: Family) -> int | None:
    subgroups = physical.properties("SubgroupProperties")
    families = ("BASIC", "VOTE", "ARITHMETIC", "BALLOT", "SHUFFLE", "SHUFFLE_RELATIVE")
    has_operations = all(subgroups.supportedOperations & getattr(vk, f"VK_SUBGROUP_FEATURE_{f}_BIT") for f in families)
    compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
    if not (has_operations and subgroups.supportedStages & compute and _FULL_SUBGROUPS.is_on(physical)):
        return None
    if "full_subgroups_crash" in family.faults:  # Nothing else guarantees that subgroups are full.
        return None
    if _chooses_subgroup_size(control) or control.minSubgroupSize == control.maxSubgroupSize:
        # A workgroup of the guaranteed size must not have more subgroups than a pipeline that asks for a size may.
        least = next_power_of_two(ceil_div(Traits.max_invocations, control.maxComputeWorkgroupSubgroups or 128))
        smallest = min(max(control.minSubgroupSize, least), control.maxSubgroupSize)
        return family.subgroup_size(smallest, control.maxSubgroupSize)
    # A module before SPIR-V 1.6 that asks for no size gets `subgroupSize`. Drivers on top of Metal or Direct3D only
    # pretend so, while the compiler below picks a width for each pipeline. On Apple's own GPUs it always picks 32.
    layered = physical.driver in (vk.VK_DRIVER_ID_MOLTENVK, vk.VK_DRIVER_ID_MESA_DOZEN)
    return None if layered and physical.core.vendorID != _APPLE else int(subgroups.subgroupSize)


def _wants_matrix_units(family: Family) -> bool:
    setting = os.environ.get("VKINFER_MATRIX_UNITS")
    if setting == "0" or "matrix_units_crash" in family.faults:
        return False
    return setting == "1" or "slow_matrix_units" not in family.faults


def _coopmat_shape(physical: PhysicalDevice, operands: str, accumulators: str) -> tuple[int, int, int] | None:
    if not all(f.is_on(physical) for f in _COOPMAT_FEATURES):
        return None
    stages = physical.properties("CooperativeMatrixPropertiesKHR").cooperativeMatrixSupportedStages
    list_shapes = instance_function(get_instance(), "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    if list_shapes is None or not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return None
    offers = query_list("VkCooperativeMatrixPropertiesKHR", list_shapes, physical.handle)
    shapes = [
        (offer.MSize, offer.NSize, offer.KSize)
        for offer in offers
        if offer.AType == offer.BType == _COMPONENT_TYPES[operands]
        and offer.CType == offer.ResultType == _COMPONENT_TYPES[accumulators]
        and offer.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not offer.saturatingAccumulation
    ]
    # The shaders address fragments in chunks of eight float16, and divide tiles whose sides are powers of two.
    shapes = [(m, n, k) for m, n, k in shapes if min(n, k) >= 8 and (m * n * k).bit_count() == 1]
    return max(shapes, key=lambda shape: (shape == _PREFERRED_COOPMAT_SHAPE, math.prod(shape)), default=None)


def _compute_units(physical: PhysicalDevice) -> int:
    """Return the number that the driver reports, or 0."""
    if physical.type == "CPU":
        return os.cpu_count() or 1
    nvidia = physical.properties("ShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins")
    amd = physical.properties("ShaderCorePropertiesAMD", "VK_AMD_shader_core_properties")
    arm = physical.properties("ShaderCoreBuiltinsPropertiesARM", "VK_ARM_shader_core_builtins")
    amd_units = amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
    return int(nvidia.shaderSMCount or amd_units or arm.shaderCoreCount)


def choose_setup(physical: PhysicalDevice) -> Setup:
    limits = physical.limits
    control = physical.properties("SubgroupSizeControlProperties", _SIZE_CONTROL)
    family = device_family(physical)
    subgroup_size = _subgroup_size(physical, control, family)
    requires_size = _chooses_subgroup_size(control)
    core = struct("VkPhysicalDeviceFeatures")
    vk.vkGetPhysicalDeviceFeatures(physical.handle, core)
    has_matrices = subgroup_size and _wants_matrix_units(family)
    matrix_shape = _coopmat_shape(physical, "float16", "float32") if has_matrices else None
    integer_shape = _coopmat_shape(physical, "int8", "int32") if matrix_shape and _INT8.is_on(physical) else None
    wants_bfloat16 = family.matmul.bf16x6 or family.name == UNKNOWN  # Its calibration tries Hopper's tiles.
    offers_bfloat16 = bool(matrix_shape and wants_bfloat16 and core.shaderInt16) and _BFLOAT16.is_on(physical)
    bfloat16 = offers_bfloat16 and _coopmat_shape(physical, "bfloat16", "float32") == matrix_shape

    features = [feature for feature in _WHERE_PRESENT if feature.is_on(physical)]
    if reports_spills(physical) and STATISTICS.is_on(physical):
        features.append(STATISTICS)
    max_invocations = limits.maxComputeWorkGroupInvocations
    if subgroup_size:
        features.append(_FULL_SUBGROUPS)
        if requires_size:
            max_invocations = min(max_invocations, control.maxComputeWorkgroupSubgroups * subgroup_size)
    if matrix_shape:
        features.extend(_INT8 if integer_shape and f.struct == _INT8.struct else f for f in _COOPMAT_FEATURES)
    elif _FLOAT16.is_on(physical):
        features.append(_FLOAT16)
    if bfloat16:
        features.append(_BFLOAT16)

    traits = Traits(
        name=physical.name,
        software=physical.type == "CPU",
        compute_units=_compute_units(physical) or _ESTIMATED_COMPUTE_UNITS[physical.type],
        compute_units_reported=bool(_compute_units(physical)),
        max_shared_bytes=limits.maxComputeSharedMemorySize,
        max_invocations=max_invocations,
        max_workgroup_size=tuple(limits.maxComputeWorkGroupSize),
        max_groups=tuple(limits.maxComputeWorkGroupCount),
        max_storage_buffers=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers),
        max_binding_bytes=limits.maxStorageBufferRange // BINDING_GRANULE * BINDING_GRANULE,
        offset_alignment=max(BINDING_GRANULE, limits.minStorageBufferOffsetAlignment),
        subgroup_size=subgroup_size,
        matrix_shape=matrix_shape,
        float64=bool(core.shaderFloat64),
        integer_dot=_INTEGER_DOT in features,
        integer_matrix_shape=integer_shape,
        bfloat16_matrices=bfloat16,
        packed_float16=_FLOAT16.is_on(physical) and "slow_float16" not in family.faults,
        family=family,
    )
    return Setup(traits, tuple(features), requires_size, float_controls(physical), initial_workarounds(physical.driver))


def create_device(physical: PhysicalDevice, setup: Setup, family: int, extra: tuple[Feature, ...] = ()) -> Handle:
    """A VkDevice with one queue. Robust buffer access stays off: it slows every load."""
    features = setup.features + extra
    extensions = [feature.extension for feature in features if not physical.is_core(feature.extension)]
    extensions += [name for name in _WITHOUT_FEATURES if physical.has(name) and not physical.is_core(name)]
    enabled = [struct(f"VkPhysicalDevice{f.struct}", **dict.fromkeys(f.members, True)) for f in features]
    queue = struct("VkDeviceQueueCreateInfo", queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
    info = struct(
        "VkDeviceCreateInfo",
        pNext=chain(*enabled),
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=extensions,
        pEnabledFeatures=struct(
            "VkPhysicalDeviceFeatures", shaderFloat64=setup.traits.float64, shaderInt16=setup.traits.bfloat16_matrices
        ),
    )
    device = vk.ffi.new("VkDevice*")
    check(vk.vkCreateDevice(physical.handle, info, vk.ffi.NULL, device), f"open {physical.name}")
    return device[0]
