"""Replaces a module's specialisation constants, and the expressions made of them, by plain constants.

Drivers should do this themselves. SwiftShader leaves the expressions unfolded, and then compiles and runs every
branch of a shader that was meant to shrink to a few.
"""

import functools
import operator
from array import array
from collections.abc import Callable, Mapping

_HEADER_WORDS = 5
_TYPE_BOOL, _TRUE, _FALSE, _CONSTANT, _COMPOSITE = 20, 41, 42, 43, 44
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_COMPOSITE, _SPEC_OP = 48, 49, 50, 51, 52
_FUNCTION, _DECORATE, _SPEC_ID = 54, 71, 1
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
    """A module as runs of words that stay, and between them the instructions that depend on specialisation."""

    def __init__(self, code: bytes) -> None:
        words = array("I", code)
        self.parts: list[tuple[bytes, list[int]]] = []
        self.ids: dict[int, int] = {}
        self.values: dict[int, int] = {}
        self.bool_type = 0
        start, at = 0, _HEADER_WORDS
        while (opcode := words[at] & 0xFFFF) != _FUNCTION:
            end = at + (words[at] >> 16)
            is_id = opcode == _DECORATE and words[at + 2] == _SPEC_ID
            if is_id or _SPEC_TRUE <= opcode <= _SPEC_OP:
                self.parts.append((code[4 * start : 4 * at], words[at:end].tolist()))
                start = end
            if is_id:
                self.ids[words[at + 1]] = words[at + 3]
            elif opcode == _TYPE_BOOL:
                self.bool_type = words[at + 1]
            elif opcode in (_TRUE, _FALSE) or (opcode == _CONSTANT and end - at == 4):
                self.values[words[at + 2]] = words[at + 3] if opcode == _CONSTANT else int(opcode == _TRUE)
            at = end
        self.rest = code[4 * start :]


_parse = functools.lru_cache(maxsize=128)(_Module)


def specialise(code: bytes, constants: Mapping[int, int]) -> bytes:
    """Return the module with `constants`, which are 32-bit words by id. Those not given keep their defaults."""
    module = _parse(code)
    values = dict(module.values)
    unfolded: set[int] = set()
    result = array("I")
    for before, words in module.parts:
        result.frombytes(before)
        opcode, kind, name, *operands = words[0] & 0xFFFF, *words[1:]
        if opcode == _DECORATE:
            continue
        if opcode == _SPEC_COMPOSITE and unfolded.isdisjoint(operands):
            result.extend([words[0] - _SPEC_COMPOSITE + _COMPOSITE, *words[1:]])
            continue
        if opcode <= _SPEC_CONSTANT:
            value = constants.get(module.ids[name], operands[0] if operands else int(opcode == _SPEC_TRUE))
        elif opcode == _SPEC_OP and operands[0] in _OPERATIONS and all(other in values for other in operands[1:]):
            value = _OPERATIONS[operands[0]](*(values[other] for other in operands[1:])) & _WORD
        else:
            unfolded.add(name)
            result.extend(words)
            continue
        if kind == module.bool_type:
            value = int(value != 0)
            result.extend([3 << 16 | (_TRUE if value else _FALSE), kind, name])
        else:
            result.extend([4 << 16 | _CONSTANT, kind, name, value])
        values[name] = value
    return result.tobytes() + module.rest
