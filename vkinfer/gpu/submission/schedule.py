"""Arranges commands into submissions, each a list of barrier groups: commands with no barrier between them."""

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
    """Group the commands, dropping barriers and splits that separate nothing.

    With `serialise`, each command gets a group of its own.
    """
    submissions: list[list[CommandGroup]] = [[]]
    needs_group, needs_submission = True, False
    for command in _in_parts(commands):
        if isinstance(command, Dispatch | Copy):
            if needs_submission and submissions[-1]:
                submissions.append([])
            if needs_group:
                submissions[-1].append([])
            submissions[-1][-1].append(command)
            needs_group, needs_submission = serialise, False
        elif isinstance(command, Barrier):
            needs_group = True
        elif isinstance(command, Split):
            needs_group = needs_submission = True
        else:
            raise LaunchError(f"Cannot record {command!r}: it is not a Dispatch, Copy, Barrier or Split.")
    return submissions


def has_copy(group: CommandGroup) -> bool:
    return Copy in map(type, group)
