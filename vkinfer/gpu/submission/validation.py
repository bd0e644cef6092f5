"""Checks made before anything is recorded: pure functions of a device's traits and a shader's manifest.

A driver given any of these faults may crash, hang or write to other memory, and will not say why.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vkinfer.core.errors import LaunchError
from vkinfer.core.symbolic import hint
from vkinfer.core.traits import Traits
from vkinfer.gpu.shaders.manifest import OPTIONAL_INDEX, Shader
from vkinfer.gpu.submission.commands import Copy, Dispatch, Span

_COOPMAT_CAPABILITIES = frozenset(
    {"CooperativeMatrixKHR", "Float16", "StorageBuffer16BitAccess", "VulkanMemoryModel", "VulkanMemoryModelDeviceScope"}
)
_SUBGROUP_CAPABILITIES = frozenset(
    f"GroupNonUniform{family}" for family in ("", "Vote", "Arithmetic", "Ballot", "Shuffle", "ShuffleRelative")
)


@dataclass(frozen=True)
class SpecialisedShader:
    """A shader with values for its constants, found to fit a device."""

    shader: Shader
    specialisation: tuple[tuple[int, int], ...]
    """Constant ids with their 32-bit words, in order of id."""
    writable: tuple[bool, ...]
    """For each storage binding, from binding 1."""
    uses_subgroups: bool
    optional_binding: int


def launch_error(dispatch: Dispatch, problem: str) -> LaunchError:
    return LaunchError(f'Cannot launch "{dispatch.label}" (shader {dispatch.shader}): {problem}.')


def _capabilities(traits: Traits) -> set[str]:
    capabilities = {"Shader", "Matrix"}
    if traits.float64:
        capabilities.add("Float64")
    if traits.packed_float16:
        capabilities.add("Float16")
    if traits.subgroup_size:
        capabilities |= _SUBGROUP_CAPABILITIES
    if traits.matrix_shape:
        capabilities |= _COOPMAT_CAPABILITIES
    if traits.integer_dot:
        capabilities |= {"DotProduct", "DotProductInput4x8BitPacked"}
    if traits.integer_matrix_shape:
        capabilities.add("Int8")
    if traits.bfloat16_matrices:
        capabilities |= {"BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR", "Int16"}
    return capabilities


def _constant_problem(shader: Shader, constants: Mapping[str, int | bool]) -> str | None:
    for name, value in constants.items():
        if name not in shader.constants:
            return f"it has no constant {name}, only {', '.join(shader.constants) or 'none'}"
        if not isinstance(value, int | np.integer | np.bool_) or not -(1 << 31) <= int(value) < 1 << 32:
            return f"constant {name} is {value!r}, which is not a 32-bit integer"
    return None


def _workgroup_problem(traits: Traits, size: tuple[int, int, int], uses_subgroups: bool) -> str | None:
    if not all(1 <= extent <= limit for extent, limit in zip(size, traits.max_workgroup_size, strict=True)):
        return f"workgroup size {size} is not between 1 and maxComputeWorkGroupSize {traits.max_workgroup_size}"
    if math.prod(size) > traits.max_invocations:
        return f"workgroup size {size} exceeds maxComputeWorkGroupInvocations {traits.max_invocations}"
    if uses_subgroups and traits.subgroup_size and size[0] % traits.subgroup_size:
        return f"workgroup width {size[0]} is not a multiple of the subgroup size {traits.subgroup_size}"
    return None


def check_shader(traits: Traits, shader: Shader, dispatch: Dispatch) -> SpecialisedShader:
    """Check what depends only on the dispatch's shader and constants, and so needs checking once per pipeline."""
    missing = shader.capabilities - _capabilities(traits)
    if missing:
        raise launch_error(dispatch, f"it needs {', '.join(sorted(missing))}, not enabled on {traits.name}")
    uses_subgroups = any(name.startswith(("GroupNonUniform", "CooperativeMatrix")) for name in shader.capabilities)
    constants = dispatch.constants
    problem = _constant_problem(shader, constants)
    problem = problem or _workgroup_problem(traits, shader.workgroup_size(constants), uses_subgroups)
    if problem:
        raise launch_error(dispatch, problem)
    shared, limit = shader.shared_bytes(constants), traits.max_shared_bytes
    if shared > limit:
        raise launch_error(dispatch, f"{shared} bytes of shared memory exceed maxComputeSharedMemorySize {limit}")
    if any((binding.kind == "uniform") != (binding.index == 0) for binding in shader.bindings):
        raise launch_error(dispatch, "binding 0, and no other, must be a uniform block")
    optional = int(constants.get("OPTIONAL_BINDING", 0))
    fixed = [binding for binding in shader.bindings if binding.index != OPTIONAL_INDEX]
    count, limit = max([optional, *(binding.index for binding in fixed)]), traits.max_storage_buffers
    if count > limit:
        raise launch_error(dispatch, f"{count} storage buffers exceed maxPerStageDescriptorStorageBuffers {limit}")
    written = {optional, *(binding.index for binding in fixed if binding.writable)}
    words = sorted((shader.constants[name].id, int(value) & 0xFFFFFFFF) for name, value in constants.items())
    writable = tuple(index + 1 in written for index in range(count))
    return SpecialisedShader(shader, tuple(words), writable, uses_subgroups, optional)


def span_problem(span: Span) -> str | None:
    buffer, offset, size = span
    if offset < 0 or size < 0 or offset + size > buffer.size:
        return f"{size} bytes at offset {offset} lie outside a buffer of {buffer.size} bytes"
    return None


def check_dispatch(traits: Traits, specialised: SpecialisedShader, dispatch: Dispatch) -> None:
    """Check the grid and the bindings."""
    grid, limits = tuple(map(hint, dispatch.grid)), traits.max_groups
    if len(grid) != 3 or not (0 <= grid[0] <= limits[0] and 0 <= grid[1] <= limits[1] and 0 <= grid[2] <= limits[2]):
        raise launch_error(dispatch, f"grid {grid} is not three counts within maxComputeWorkGroupCount {limits}")
    bindings, writable = dispatch.bindings, specialised.writable
    if len(bindings) > len(writable) and any(bindings[len(writable) :]):
        raise launch_error(dispatch, f"it has {len(writable)} storage bindings, but {len(bindings)} were given")
    for index, written in enumerate(writable):
        span = bindings[index] if index < len(bindings) else None
        if span is None:
            problem = "the shader writes it, but no buffer was given" if written else None
        elif span.offset % traits.offset_alignment:
            problem = f"offset {span.offset} is not a multiple of the offset alignment {traits.offset_alignment}"
        elif span.size > traits.max_binding_bytes:
            problem = f"{span.size} bytes exceed maxStorageBufferRange {traits.max_binding_bytes}"
        else:
            problem = span_problem(span)
        if problem:
            raise launch_error(dispatch, f"binding {index + 1}: {problem}")


def check_copy(copy: Copy) -> None:
    source, target = copy
    problem = span_problem(source) or span_problem(target)
    if source.size != target.size:
        problem = f"the source has {source.size} bytes and the target {target.size}"
    elif source.buffer is target.buffer and abs(source.offset - target.offset) < source.size:
        problem = f"{source.size} bytes at offsets {source.offset} and {target.offset} of one buffer overlap"
    if problem:
        raise LaunchError(f"Cannot copy: {problem}.")
