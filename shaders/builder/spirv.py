"""Reads the declarations of a SPIR-V module. The numbers are those of the SPIR-V specification."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum

from shaders.builder import BuildError

_MAGIC = 0x07230203
_HEADER_WORDS = 5


class Op(IntEnum):
    NAME = 5
    MEMBER_NAME = 6
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    VARIABLE = 59
    DECORATE = 71
    MEMBER_DECORATE = 72
    COMPOSITE_EXTRACT = 81
    EXECUTION_MODE_ID = 331


class Decoration(IntEnum):
    SPEC_ID = 1
    BLOCK = 2
    BUFFER_BLOCK = 3
    ARRAY_STRIDE = 6
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


class StorageClass(IntEnum):
    UNIFORM_CONSTANT = 0
    UNIFORM = 2
    WORKGROUP = 4
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


MODE_LOCAL_SIZE = 17
MODE_LOCAL_SIZE_ID = 38
BUILT_IN_WORKGROUP_SIZE = 25

CAPABILITIES = {
    0: "Matrix",
    1: "Shader",
    9: "Float16",
    10: "Float64",
    11: "Int64",
    12: "Int64Atomics",
    22: "Int16",
    39: "Int8",
    61: "GroupNonUniform",
    62: "GroupNonUniformVote",
    63: "GroupNonUniformArithmetic",
    64: "GroupNonUniformBallot",
    65: "GroupNonUniformShuffle",
    66: "GroupNonUniformShuffleRelative",
    67: "GroupNonUniformClustered",
    68: "GroupNonUniformQuad",
    4428: "WorkgroupMemoryExplicitLayoutKHR",
    4429: "WorkgroupMemoryExplicitLayout8BitAccessKHR",
    4430: "WorkgroupMemoryExplicitLayout16BitAccessKHR",
    4433: "StorageBuffer16BitAccess",
    4434: "UniformAndStorageBuffer16BitAccess",
    4448: "StorageBuffer8BitAccess",
    4449: "UniformAndStorageBuffer8BitAccess",
    5116: "BFloat16TypeKHR",
    5118: "BFloat16CooperativeMatrixKHR",
    5345: "VulkanMemoryModel",
    5346: "VulkanMemoryModelDeviceScope",
    5430: "CooperativeMatrixReductionsNV",
    5431: "CooperativeMatrixConversionsNV",
    5432: "CooperativeMatrixPerElementOperationsNV",
    5433: "CooperativeMatrixTensorAddressingNV",
    5434: "CooperativeMatrixBlockLoadsNV",
    5439: "TensorAddressingNV",
    6018: "DotProductInput4x8BitPacked",
    6019: "DotProduct",
    6022: "CooperativeMatrixKHR",
    6033: "AtomicFloat32AddEXT",
}

# The operations of OpSpecConstantOp, under the names that vkinfer/gpu/shaders/manifest.py evaluates.
# Booleans are 0 and 1.
OPERATIONS = {
    126: "neg",
    128: "add",
    130: "sub",
    132: "mul",
    134: "udiv",
    135: "sdiv",
    137: "umod",
    138: "srem",
    139: "smod",
    164: "eq",
    165: "ne",
    166: "or",
    167: "and",
    168: "is_zero",
    169: "select",
    170: "eq",
    171: "ne",
    172: "ugt",
    173: "sgt",
    174: "uge",
    175: "sge",
    176: "ult",
    177: "slt",
    178: "ule",
    179: "sle",
    194: "ushr",
    195: "sshr",
    196: "shl",
    197: "or",
    198: "xor",
    199: "and",
    200: "not",
}


@dataclass(frozen=True)
class Definition:
    """A type, constant or global variable."""

    op: int
    type: int  # Zero for a type.
    operands: tuple[int, ...]  # The operands after the result id.
    position: int  # The index of the instruction's first word in the module.


class Module:
    """Everything that a module declares before its first function, indexed by result id."""

    def __init__(self, code: bytes) -> None:
        self.words: list[int] = list(struct.unpack_from(f"<{len(code) // 4}I", code))
        if len(self.words) < _HEADER_WORDS or self.words[0] != _MAGIC:
            raise BuildError("the compiler's output is not SPIR-V")
        self.capabilities: list[int] = []
        self.modes: dict[int, tuple[int, ...]] = {}
        self.names: dict[int, str] = {}
        self.member_names: dict[tuple[int, int], str] = {}
        self.decorations: dict[int, dict[int, int]] = defaultdict(dict)
        self.member_decorations: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        self.definitions: dict[int, Definition] = {}

        position = _HEADER_WORDS
        while position < len(self.words):
            length, op = divmod(self.words[position], 1 << 16)
            if op == Op.FUNCTION:
                break
            if length == 0:
                raise BuildError(f"the compiler's output has an empty instruction at word {position}")
            self._record(op, tuple(self.words[position + 1 : position + length]), position)
            position += length

    def _record(self, op: int, operands: tuple[int, ...], position: int) -> None:
        if op == Op.CAPABILITY:
            self.capabilities.append(operands[0])
        elif op in (Op.EXECUTION_MODE, Op.EXECUTION_MODE_ID):
            self.modes[operands[1]] = operands[2:]
        elif op == Op.NAME:
            self.names[operands[0]] = _string(operands[1:])
        elif op == Op.MEMBER_NAME:
            self.member_names[operands[0], operands[1]] = _string(operands[2:])
        elif op == Op.DECORATE:
            self.decorations[operands[0]][operands[1]] = operands[2] if len(operands) > 2 else 0
        elif op == Op.MEMBER_DECORATE:
            self.member_decorations[operands[0], operands[1]][operands[2]] = operands[3] if len(operands) > 3 else 0
        elif Op.TYPE_BOOL <= op <= Op.TYPE_POINTER:
            self.definitions[operands[0]] = Definition(op, 0, operands[1:], position)
        elif Op.CONSTANT_TRUE <= op <= Op.SPEC_CONSTANT_OP or op == Op.VARIABLE:
            self.definitions[operands[1]] = Definition(op, operands[0], operands[2:], position)

    def variables(self, *classes: StorageClass) -> dict[int, int]:
        """The global variables of these storage classes, each with the type that it points to."""
        return {
            variable: self.definitions[definition.type].operands[1]
            for variable, definition in self.definitions.items()
            if definition.op == Op.VARIABLE and definition.operands[0] in classes
        }

    def code(self) -> bytes:
        """The module as the contents of a SPIR-V file."""
        return struct.pack(f"<{len(self.words)}I", *self.words)


def _string(words: tuple[int, ...]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
