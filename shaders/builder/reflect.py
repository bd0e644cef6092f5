"""Describes a compiled shader's interface, in the form that vkinfer/gpu/shaders/manifest.py reads."""

from typing import Any

from shaders.builder import BuildError, spirv
from shaders.builder.constants import Constants
from shaders.builder.spirv import Decoration, Module, Op, StorageClass


def reflect(code: bytes) -> tuple[bytes, dict[str, Any]]:
    """Return the SPIR-V to ship, and its entry in the manifest."""
    module = Module(code)
    constants = Constants(module)
    constants.share_defaults()
    entry = {
        "bindings": _bindings(module),
        "capabilities": _capabilities(module),
        "constants": constants.describe(),
        "workgroup_size": constants.workgroup_size(),
        "shared_bytes": constants.shared_bytes(),
        "params": _params(module),
    }
    return module.code(), entry


def _capabilities(module: Module) -> list[str]:
    if unknown := set(module.capabilities) - spirv.CAPABILITIES.keys():
        raise BuildError(f"SPIR-V capabilities {sorted(unknown)} have no name: add them to shaders/builder/spirv.py")
    return sorted(spirv.CAPABILITIES[number] for number in module.capabilities)


def _bindings(module: Module) -> list[tuple[int, str, bool]]:
    if module.variables(StorageClass.PUSH_CONSTANT, StorageClass.UNIFORM_CONSTANT):
        raise BuildError("push constants, images and samplers are not supported: use buffers")
    storage = _storage_buffers(module)
    kinds: dict[int, str] = {}
    written = set()
    for variable, block in module.variables(StorageClass.UNIFORM, StorageClass.STORAGE_BUFFER).items():
        decorations = module.decorations[variable]
        index = decorations[Decoration.BINDING]
        if decorations.get(Decoration.DESCRIPTOR_SET, 0) != 0 or module.definitions[block].op != Op.TYPE_STRUCT:
            raise BuildError(f"binding {index} must be a single buffer in descriptor set 0")
        kind = "storage" if variable in storage else "uniform"
        if kinds.setdefault(index, kind) != kind:
            raise BuildError(f"binding {index} is declared as both a uniform and a storage buffer")
        if kind == "storage" and not _is_read_only(module, variable, block):
            written.add(index)
    return [(index, kind, index in written) for index, kind in sorted(kinds.items())]


def _storage_buffers(module: Module) -> set[int]:
    # Before SPIR-V 1.3 a storage buffer is a uniform variable whose type is a BufferBlock.
    uniforms = module.variables(StorageClass.UNIFORM)
    older = {variable for variable, block in uniforms.items() if Decoration.BUFFER_BLOCK in module.decorations[block]}
    return older | module.variables(StorageClass.STORAGE_BUFFER).keys()


def _is_read_only(module: Module, variable: int, block: int) -> bool:
    if Decoration.NON_WRITABLE in module.decorations[variable]:
        return True
    members = range(len(module.definitions[block].operands))
    return all(Decoration.NON_WRITABLE in module.member_decorations[block, member] for member in members)


def _params(module: Module) -> dict[str, tuple[int, str, int]]:
    """The offset, scalar type and scalar count of each member of the uniform block at binding 0."""
    params = {}
    storage = _storage_buffers(module)
    for variable, block in module.variables(StorageClass.UNIFORM).items():
        if variable in storage or module.decorations[variable][Decoration.BINDING] != 0:
            continue
        for member, type_id in enumerate(module.definitions[block].operands):
            name = module.member_names[block, member]
            offset = module.member_decorations[block, member][Decoration.OFFSET]
            params[name] = (offset, *_scalars(module, type_id, name))
    return params


def _scalars(module: Module, type_id: int, name: str) -> tuple[str, int]:
    match module.definitions[type_id]:
        case spirv.Definition(op=Op.TYPE_INT, operands=(32, signed)):
            return "int" if signed else "uint", 1
        case spirv.Definition(op=Op.TYPE_FLOAT, operands=(32,)):
            return "float", 1
        case spirv.Definition(op=Op.TYPE_VECTOR, operands=(component, count)):
            return _scalars(module, component, name)[0], count
        case spirv.Definition(op=Op.TYPE_ARRAY, operands=(element, length)):
            scalar, count = _scalars(module, element, name)
            if module.decorations[type_id][Decoration.ARRAY_STRIDE] != 4 * count:
                raise BuildError(f"parameter {name}: std140 pads array elements to 16 bytes, so use 4-vectors")
            if module.definitions[length].op != Op.CONSTANT:
                raise BuildError(f"parameter {name}: the array's length must not be a specialisation constant")
            return scalar, count * module.definitions[length].operands[0]
    raise BuildError(f"parameter {name} must be a uint, int or float, a vector of them, or an array of 4-vectors")
