"""Commands, arranged as submissions of steps with one barrier between each step and the next."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeAlias

from vkinfer.core.errors import LaunchError
from vkinfer.core.sizes import varies
from vkinfer.gpu.commands import Barrier, Command, Copy, Dispatch, Split

Step: TypeAlias = list[Dispatch | Copy]


class Part(Dispatch):
    """The workgroups of a dispatch from `base` on."""

    base: tuple[int, int, int]


def _in_parts(commands: Iterable[Command]) -> Iterator[Command]:
    for command in commands:
        if not isinstance(command, Dispatch) or command.parts == 1 or any(map(varies, command.grid)):
            yield command
            continue
        # Shaders number workgroups by the grid's width, so a part keeps that unless there is only one row.
        width, height, depth = command.grid
        length = height if height > 1 else width
        for start, stop in pairwise(sorted({length * number // command.parts for number in range(command.parts + 1)})):
            grid = (width, stop - start, depth) if height > 1 else (stop - start, 1, depth)
            part = Part(*command._replace(grid=grid))
            part.base = (0, start, 0) if height > 1 else (start, 0, 0)
            yield from (Split(), part) if start else (part,)


def arrange(commands: Iterable[Command], *, serialise: bool) -> list[list[Step]]:
    """Drop the barriers and splits that separate nothing. `serialise` gives every command a step of its own."""
    submissions: list[list[Step]] = [[]]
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


def has_copy(step: Step) -> bool:
    return Copy in map(type, step)
