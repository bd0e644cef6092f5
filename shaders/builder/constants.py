"""Reflects specialisation constants, and the sizes that depend on them: the workgroup and its shared memory."""

from typing import TypeAlias

from shaders.builder import BuildError, spirv
from shaders.builder.spirv import Decoration, Module, Op, StorageClass

# A literal, the name of a constant, or [operation, operand...].
Expression: TypeAlias = "int | str | list[Expression]"


class Constants:
    """The specialisation constants of one module."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._ids = {
            result: decorations[Decoration.SPEC_ID]
            for result, decorations in module.decorations.items()
            if Decoration.SPEC_ID in decorations
        }
        # `local_size_x_id = N` declares a nameless constant, often beside a named one with the same id.
        self._declarations: dict[int, int] = {}
        self._names: dict[int, str] = {}
        for result, spec_id in self._ids.items():
            if name := module.names.get(result):
                if spec_id in self._names:
                    raise BuildError(f"constants {self._names[spec_id]} and {name} share constant_id {spec_id}")
                self._declarations[spec_id], self._names[spec_id] = result, name
        for axis, result in zip("xyz", self._workgroup_constants(), strict=False):
            if result in self._ids and self._ids[result] not in self._names:
                spec_id = self._ids[result]
                self._declarations[spec_id], self._names[spec_id] = result, f"local_size_{axis}"

    def share_defaults(self) -> None:
        """Patch the module so that each nameless constant has the default of the named constant with the same id.

        Otherwise a pipeline that leaves `THREADS = 64` at its default would run workgroups of one invocation.
        """
        module = self._module
        for result, spec_id in self._ids.items():
            twin, named = module.definitions[result], module.definitions[self._declarations[spec_id]]
            if twin.op == named.op == Op.SPEC_CONSTANT:
                module.words[twin.position + 3] = named.operands[0]

    def describe(self) -> dict[str, tuple[int, int]]:
        """Each constant's id and default, by name."""
        return {name: (spec_id, self._default(spec_id)) for spec_id, name in sorted(self._names.items())}

    def _default(self, spec_id: int) -> int:
        constant = self._module.definitions[self._declarations[spec_id]]
        if constant.op != Op.SPEC_CONSTANT:
            return int(constant.op == Op.SPEC_CONSTANT_TRUE)
        scalar = self._module.definitions[constant.type]
        if scalar.op != Op.TYPE_INT or scalar.operands[0] != 32:
            raise BuildError(f"constant {self._names[spec_id]} must be uint, int or bool")
        word, signed = constant.operands[0], scalar.operands[1]
        return word - 2**32 if signed and word >= 2**31 else word

    def _workgroup_constants(self) -> tuple[int, ...]:
        # The built-in takes precedence over the execution modes.
        for result, decorations in self._module.decorations.items():
            if decorations.get(Decoration.BUILT_IN) == spirv.BUILT_IN_WORKGROUP_SIZE:
                return self._module.definitions[result].operands
        return self._module.modes.get(spirv.MODE_LOCAL_SIZE_ID, ())

    def workgroup_size(self) -> list[Expression]:
        """The workgroup's extent along x, y and z."""
        if results := self._workgroup_constants():
            return [self.expression(result) for result in results]
        return list(self._module.modes[spirv.MODE_LOCAL_SIZE])

    def expression(self, result: int) -> Expression:
        """The value of an integer or boolean constant."""
        if result in self._ids:
            return self._names[self._ids[result]]
        constant = self._module.definitions[result]
        if constant.op == Op.CONSTANT:
            return constant.operands[0]
        if constant.op in (Op.CONSTANT_TRUE, Op.CONSTANT_FALSE):
            return int(constant.op == Op.CONSTANT_TRUE)
        operation = constant.op
        if constant.op == Op.SPEC_CONSTANT_OP:
            operation, *operands = constant.operands
            if operation in spirv.OPERATIONS:
                return [spirv.OPERATIONS[operation], *map(self.expression, operands)]
            if operation == Op.COMPOSITE_EXTRACT:
                composite = self._module.definitions[operands[0]]
                if composite.op in (Op.CONSTANT_COMPOSITE, Op.SPEC_CONSTANT_COMPOSITE) and len(operands) == 2:
                    return self.expression(composite.operands[operands[1]])
        raise BuildError(f"a size depends on SPIR-V opcode {operation}; compute it from 32-bit scalars")

    def shared_bytes(self) -> Expression:
        """The bytes of shared memory that count against Vulkan's limit: all variables, laid out in turn by std430."""
        types = list(self._module.variables(StorageClass.WORKGROUP).values())
        if not any(Decoration.BLOCK in self._module.decorations[type_id] for type_id in types):
            return self._sequence(types)[0]
        # Explicitly laid out blocks all start at offset zero.
        return ["max", 0, *(self._layout(type_id)[0] for type_id in types)]

    def _sequence(self, types: list[int]) -> tuple[Expression, int]:
        end: Expression = 0
        largest = 1
        for type_id in types:
            size, alignment = self._layout(type_id)
            end = ["append", end, size, alignment]
            largest = max(largest, alignment)
        return end, largest

    def _layout(self, type_id: int) -> tuple[Expression, int]:
        """The size and alignment of a type, in bytes."""
        definition = self._module.definitions.get(type_id)
        match definition:
            case spirv.Definition(op=Op.TYPE_BOOL):
                return 4, 4
            case spirv.Definition(op=Op.TYPE_INT | Op.TYPE_FLOAT, operands=(bits, *_)):
                return bits // 8, bits // 8
            case spirv.Definition(op=Op.TYPE_VECTOR, operands=(component, count)):
                width = self._layout(component)[1]
                return width * count, width * (4 if count == 3 else count)
            case spirv.Definition(op=Op.TYPE_ARRAY, operands=(element, length)):
                size, alignment = self._layout(element)
                return ["repeat", size, self.expression(length), alignment], alignment
            case spirv.Definition(op=Op.TYPE_STRUCT, operands=members):
                size, alignment = self._sequence(list(members))
                return ["repeat", size, 1, alignment], alignment
        raise BuildError("shared variables must be made of scalars, vectors, arrays and structs")
