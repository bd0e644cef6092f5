"""Commands, arranged as submissions of steps with one barrier between each step and the next."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from vkinfer.core.errors import LaunchError
from vkinfer.gpu.submission.commands import Barrier, Command, Copy, Dispatch, Split

CommandGroup: TypeAlias = list[Dispatch | Copy]


class Continuation(Dispatch):
    """Any part of a dispatch but the first."""


def _in_parts(commands: Iterable[Command]) -> Iterator[Command]:
    for command in commands:
        if isinstance(command, Dispatch) and command.parts:
            first, *later = (part._replace(bindings=command.bindings) for part in command.parts)
            yield first
            for part in later:
                yield from (Split(), Continuation(*part))
        else:
            yield command


def arrange(commands: Iterable[Command], *, serialise: bool) -> list[list[CommandGroup]]:
    """Drop the barriers and splits that separate nothing. `serialise` gives every command a step of its own."""
    submissions: list[list[CommandGroup]] = [[]]
    needs_step, needs_submission = True, False
    for command in _in_parts(commands):
        if isinstance(command, Dispatch | Copy):
            if needs_submission and submissions[-1]:
                submissions.append([])
            if needs_step:
                submissions[-1].append([])
            submissions[-1][-1].append(command)
            needs_step, needs_submission = serialise, False
        elif isinstance(command, Barrier):
            needs_step = True
        elif isinstance(command, Split):
            needs_step = needs_submission = True
        else:
            raise LaunchError(f"Cannot record {command!r}: it is not a Dispatch, Copy, Barrier or Split.")
    return submissions


def has_copy(step: CommandGroup) -> bool:
    return Copy in map(type, step)
