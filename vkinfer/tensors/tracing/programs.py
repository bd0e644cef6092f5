"""Lets traces that differ only in their constants share one plan."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, walk

MAX_PROGRAMS = 128


@dataclass(frozen=True, eq=False)
class Program:
    """A graph that the runtime plans. It is fed its inputs, and then the constants whose numbers are in `fed`."""

    inputs: Sequence[Value]
    constants: Sequence[Value]
    fed: Sequence[int]
    outputs: Sequence[Value]


def replay(operands: list[Value], program: Program) -> tuple[list[Value], None]:
    """Return the outputs as computed from the runtime's operands, which know how they lie in memory."""
    new = dict(zip([*program.inputs, *[program.constants[number] for number in program.fed]], operands, strict=True))
    for value in walk(program.outputs):
        if value.op is not None and not (value.is_constant and new.keys().isdisjoint(value.inputs)):
            new[value] = value.with_inputs(tuple(map(new.get, value.inputs, value.inputs)))
    return [new.get(value, value) for value in program.outputs], None


class Programs:
    """The latest programs of one function. A constant is part of the plan until it is seen to change."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, Program] = OrderedDict()

    def find(self, signature: Hashable, inputs: list[Value], outputs: list[Value]) -> tuple[Program, list[Array]]:
        """Return a program that computes the outputs, and the arrays to feed it after the inputs."""
        numbers = {value: number for number, value in enumerate(inputs)}
        structure: list[Hashable] = [(value.dtype, value.shape) for value in inputs]
        constants = []
        for value in walk(outputs):
            if value not in numbers:
                numbers[value] = len(numbers)
                structure.append((value.dtype, value.shape, value.op, *[numbers[part] for part in value.inputs]))
                if value.data is not None:
                    constants.append(value)
        key = (signature, len(inputs), tuple(structure), *[numbers[value] for value in outputs])
        program = self._known.pop(key, None)
        if program is None:
            program = Program(inputs, constants, (), outputs)
        else:
            fed = set(program.fed)
            pairs = enumerate(zip(constants, program.constants, strict=True))
            if changed := [number for number, (new, old) in pairs if number not in fed and _differ(new, old)]:
                program = Program(inputs, constants, [*program.fed, *changed], outputs)
        self._known[key] = program
        if len(self._known) > MAX_PROGRAMS:
            self._known.popitem(last=False)
        return program, [constants[number].numpy() for number in program.fed]


def _differ(new: Value, old: Value) -> bool:
    return new is not old and new.numpy().tobytes() != old.numpy().tobytes()
