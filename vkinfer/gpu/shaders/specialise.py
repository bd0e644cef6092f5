"""Folds a SPIR-V module's specialisation constants, and the expressions made of them, into plain constants.

Drivers should do this themselves. SwiftShader leaves the expressions unfolded, and then compiles and runs every branch
of a shader that was meant to shrink to a few.

This module also assigns the binding of a shader's optional buffer. Vulkan counts a binding against the device's limit
even if only dead code uses it. So the optional buffer takes the first free binding in launches that have it, and shares
binding 1 in the others.
"""

import functools
import operator
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence

from vkinfer.gpu.shaders.dead_branches import Branches
from vkinfer.gpu.shaders.manifest import OPTIONAL_INDEX

_HEADER_WORDS = 5
_TYPE_BOOL, _TRUE, _FALSE, _CONSTANT, _COMPOSITE = 20, 41, 42, 43, 44
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_COMPOSITE, _SPEC_OP = 48, 49, 50, 51, 52
_FUNCTION, _DECORATE, _SPEC_ID, _BINDING = 54, 71, 1, 33
_WORD = 0xFFFFFFFF


def _signed(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda a, b: function(a - (a >> 31 << 32), b - (b >> 31 << 32))


# By SPIR-V opcode. Division by zero and shifts past the width are undefined, and occur only in dead branches.
_OPERATIONS: dict[int, Callable[..., int]] = {
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: lambda a, b: a // (b or 1),
    137: lambda a, b: a % (b or 1),
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    173: _signed(operator.gt),
    174: operator.ge,
    175: _signed(operator.ge),
    176: operator.lt,
    177: _signed(operator.lt),
    178: operator.le,
    179: _signed(operator.le),
    194: operator.rshift,
    196: lambda a, b: a << min(b, 32),
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
    200: operator.invert,
}


class _Module:
    """A parsed module, in which every foldable constant is replaced by a plain one whose value `specialise` sets."""

    def __init__(self, code: bytes) -> None:
        source = array("I", code)
        self.words = source[:_HEADER_WORDS]
        self.values: dict[int, int] = {}
        """The plain constants, and the defaults of the specialisation constants, by SPIR-V result id."""
        self.spec_ids: dict[int, int] = {}
        """The SpecId of each constant, by result id. A workgroup's size shares its SpecId with another constant."""
        self.expressions: list[tuple[int, Callable[..., int], Sequence[int]]] = []
        """The constants that are computed from others, in order: a result id, an operation and its operands' ids."""
        self.numbers: list[tuple[int, int]] = []
        """Each folded number's result id, and the offset of the word that holds its value."""
        self.booleans: list[tuple[int, int]] = []
        """Each folded boolean's result id, and the offset of its instruction, whose opcode gives its value."""
        self.optional: list[int] = []
        """The offsets of the words that hold the optional buffer's binding."""
        self._unfolded: set[int] = set()
        self._bool_type = 0
        position = _HEADER_WORDS
        while (opcode := source[position] & 0xFFFF) != _FUNCTION:
            words = source[position : position + (source[position] >> 16)]
            position += len(words)
            if opcode == _DECORATE and words[2] == _SPEC_ID:
                self.spec_ids[words[1]] = words[3]
                continue
            if opcode == _DECORATE and tuple(words[2:]) == (_BINDING, OPTIONAL_INDEX):
                self.optional.append(len(self.words) + 3)
            elif opcode == _TYPE_BOOL:
                self._bool_type = words[1]
            elif opcode in (_TRUE, _FALSE) or (opcode == _CONSTANT and len(words) == 4):
                self.values[words[2]] = words[3] if opcode == _CONSTANT else int(opcode == _TRUE)
            self.words.extend(self._folded(opcode, words) if _SPEC_TRUE <= opcode <= _SPEC_OP else words)
        self.words.extend(source[position:])
        self.branches = Branches(self.words, _HEADER_WORDS, self.values)

    def _folded(self, opcode: int, words: Sequence[int]) -> Sequence[int]:
        first, type_id, result_id, *operands = words
        if opcode == _SPEC_COMPOSITE and self._unfolded.isdisjoint(operands):
            return [first - _SPEC_COMPOSITE + _COMPOSITE, *words[1:]]
        if opcode <= _SPEC_CONSTANT:
            self.values[result_id] = operands[0] if operands else int(opcode == _SPEC_TRUE)
        elif opcode == _SPEC_OP and operands[0] in _OPERATIONS and all(map(self.values.__contains__, operands[1:])):
            self.values[result_id] = 0
            self.expressions.append((result_id, _OPERATIONS[operands[0]], operands[1:]))
        else:
            self._unfolded.add(result_id)
            return words
        if type_id == self._bool_type:
            self.booleans.append((result_id, len(self.words)))
            return [3 << 16 | _FALSE, type_id, result_id]
        self.numbers.append((result_id, len(self.words) + 3))
        return [4 << 16 | _CONSTANT, type_id, result_id, 0]


_parse = functools.lru_cache(maxsize=128)(_Module)
_parsing = threading.Lock()
"""Several threads build pipelines of one shader at once. Without this lock, each would parse the module."""


def specialise(code: bytes, constants: Mapping[int, int], optional_binding: int = 0) -> bytes:
    """Return the module with `constants`, which are 32-bit words by SpecId. Those not given keep their defaults."""
    with _parsing:
        module = _parse(code)
    values = module.values | {
        result_id: constants[spec_id] for result_id, spec_id in module.spec_ids.items() if spec_id in constants
    }
    value_of = values.__getitem__
    for result_id, operation, operands in module.expressions:
        values[result_id] = operation(*map(value_of, operands)) & _WORD
    words = module.words[:]
    for result_id, offset in module.numbers:
        words[offset] = values[result_id]
    for result_id, offset in module.booleans:
        if values[result_id]:
            words[offset] = 3 << 16 | _TRUE
    for offset in module.optional:
        words[offset] = optional_binding or 1
    for start, stop, replacement in reversed(module.branches.edits(values)):
        words[start:stop] = array("I", replacement)
    return words.tobytes()
