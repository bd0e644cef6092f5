"""Reads the types, constants, variables and functions of a SPIR-V module whose constants have been specialised.

A value is a flat list of its scalars. Each scalar is an array with an element for every invocation of the dispatch, or
with one element if they all agree. Signed integers are held as unsigned ones. A cooperative matrix is a lane's eight
elements of it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from vkinfer.gpu.shaders.float_controls import instructions

(TRUE, FALSE, CONSTANT, COMPOSITE, SPEC_COMPOSITE, SPEC_OP) = (41, 42, 43, 44, 51, 52)
(FUNCTION, PARAMETER, FUNCTION_END, VARIABLE, DECORATE, MEMBER_DECORATE, LABEL) = (54, 55, 56, 59, 71, 72, 248)
(NAME, ENTRY_POINT, LOOP_MERGE, SELECTION_MERGE) = (5, 15, 246, 247)
(ARRAY_STRIDE, BUILT_IN, BINDING, OFFSET) = (6, 11, 33, 35)
FRAGMENT_ELEMENTS = 8


@dataclass
class Type:
    dtypes: list = field(default_factory=list)
    """Those of its scalars."""
    element: "Type | None" = None
    members: list = field(default_factory=list)
    offsets: list = field(default_factory=list)
    """Where each member starts, in scalars or in a buffer's words."""
    stride: int = 0
    count: int = 0
    """The number of elements, or zero if the buffer's size decides."""
    use: int | None = None
    """A cooperative matrix is A (0), B (1) or an accumulator (2)."""


class Function(NamedTuple):
    parameters: list
    blocks: dict
    """Each label's instructions. A construct's merge block comes after all of its body."""


def _repeated(element, count, stride=0, use=None):
    return Type(element.dtypes * count, element, stride=stride or len(element.dtypes), count=count, use=use)


class Module:
    def __init__(self, code):
        self.types, self.values, self.functions, self.decorations = {}, {}, {}, {}
        self.variables, self.expressions, self.names = [], [], {}
        function = block = None
        for opcode, (*operands,) in instructions(code):
            if opcode == FUNCTION:
                function = self.functions[operands[1]] = Function([], {})
            elif function is None:
                self._declare(opcode, operands)
            elif opcode == PARAMETER:
                function.parameters.append(operands[1])
            elif opcode == LABEL:
                block = function.blocks[operands[0]] = []
            elif opcode not in (FUNCTION_END, LOOP_MERGE, SELECTION_MERGE):
                block.append((opcode, operands))

    def _declare(self, opcode, operands):
        if opcode == ENTRY_POINT:
            self.entry = operands[1]
        elif opcode == NAME:
            self.names[operands[0]] = np.array(operands[1:], np.uint32).tobytes().rstrip(b"\0").decode()
        elif opcode in (DECORATE, MEMBER_DECORATE):
            length = 2 if opcode == DECORATE else 3
            self.decorations[tuple(operands[:length])] = operands[-1]
        elif opcode in (TRUE, FALSE):
            self.values[operands[1]] = [np.array([opcode == TRUE])]
        elif opcode == CONSTANT:
            (dtype,) = self.types[operands[0]].dtypes
            self.values[operands[1]] = [np.array(operands[2:], np.uint32).view(dtype)[:1]]
        elif opcode == SPEC_OP:
            self.expressions.append((operands[2], [*operands[:2], *operands[3:]]))
        elif opcode in (COMPOSITE, SPEC_COMPOSITE):
            self.expressions.append((80, operands))
        elif opcode == VARIABLE:
            self.variables.append(operands)
        elif (declared := self._type(opcode, *operands)) is not None:
            self.types[operands[0]] = declared

    def _type(self, opcode, name=None, *operands):
        types, stride = self.types, self.decorations.get((name, ARRAY_STRIDE), 0) // 4
        match opcode:
            case 19:
                return Type()
            case 20:
                return Type([np.dtype(bool)])
            case 21:
                return Type([np.dtype(f"u{operands[0] // 8}")])
            case 22:
                return Type([np.dtype(ml_dtypes.bfloat16 if operands[1:] else f"f{operands[0] // 8}")])
            case 23 | 24:
                return _repeated(types[operands[0]], operands[1])
            case 28:
                return _repeated(types[operands[0]], int(self.values[operands[1]][0][0]), stride)
            case 29:
                return _repeated(types[operands[0]], 0, stride)
            case 30:
                struct = Type(members=[types[member] for member in operands])
                for index, member in enumerate(struct.members):
                    struct.offsets.append(self.decorations.get((name, index, OFFSET), 4 * len(struct.dtypes)) // 4)
                    struct.dtypes += member.dtypes
                return struct
            case 32:
                return Type(element=types[operands[1]])
            case 4456:
                return _repeated(types[operands[0]], FRAGMENT_ELEMENTS, use=int(self.values[operands[4]][0][0]))
        return None
