"""Lets traces that differ only in their constants share one plan."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, walk

MAX_PROGRAMS = 128


@dataclass(frozen=True, eq=False)
class Program:
    """A traced graph for the runtime to plan. Its operands are its inputs, then the constants indexed by `fed`."""

    inputs: Sequence[Value]
    constants: Sequence[Value]
    fed: Sequence[int]
    outputs: Sequence[Value]


def replay(operands: list[Value], program: Program) -> tuple[list[Value], None]:
    """Rebuild the program's outputs on the runtime's operands, whose values carry their layout in memory."""
    new = dict(zip([*program.inputs, *[program.constants[index] for index in program.fed]], operands, strict=True))
    for value in walk(program.outputs):
        if value.op is not None and not (value.is_constant and new.keys().isdisjoint(value.inputs)):
            new[value] = value.with_inputs(tuple(map(new.get, value.inputs, value.inputs)))
    return [new.get(value, value) for value in program.outputs], None


class ProgramCache:
    """The most recently used programs of one function.

    A constant is compiled into the plan until a later trace has another value for it. From then on it is an operand.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, Program] = OrderedDict()

    def find(self, signature: Hashable, inputs: list[Value], outputs: list[Value]) -> tuple[Program, list[Array]]:
        """Return a program that computes the outputs, and the arrays to feed it after the inputs."""
        indices = {value: index for index, value in enumerate(inputs)}
        structure: list[Hashable] = [(value.dtype, value.shape) for value in inputs]
        constants = []
        for value in walk(outputs):
            if value not in indices:
                indices[value] = len(indices)
                structure.append((value.dtype, value.shape, value.op, *[indices[part] for part in value.inputs]))
                if value.data is not None:
                    constants.append(value)
        key = (signature, len(inputs), tuple(structure), *[indices[value] for value in outputs])
        program = self._known.pop(key, None)
        if program is None:
            program = Program(inputs, constants, (), outputs)
        else:
            fed = set(program.fed)
            pairs = enumerate(zip(constants, program.constants, strict=True))
            if changed := [index for index, (new, old) in pairs if index not in fed and _differ(new, old)]:
                program = Program(inputs, constants, [*program.fed, *changed], outputs)
        self._known[key] = program
        if len(self._known) > MAX_PROGRAMS:
            self._known.popitem(last=False)
        return program, [constants[index].numpy() for index in program.fed]


def _differ(new: Value, old: Value) -> bool:
    return new is not old and new.numpy().tobytes() != old.numpy().tobytes()
