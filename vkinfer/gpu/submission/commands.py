"""The commands that a recording is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vkinfer.gpu.memory.allocator import Buffer


class Span(NamedTuple):
    """`size` bytes of a buffer, from `offset`."""

    buffer: Buffer
    offset: int
    size: int


class Dispatch(NamedTuple):
    """Run a shader over a grid of workgroups."""

    label: str
    """Names the work in errors."""
    shader: str
    constants: Mapping[str, int | bool]
    """Specialisation constants by name. Each distinct set is a pipeline; those not named keep their defaults."""
    params: Mapping[str, int | float | Sequence[int]]
    """Members of the uniform block at binding 0. Those not named are zero."""
    bindings: Sequence[Span | None]
    """Item i goes to binding i + 1. A read-only binding may be None, or left off the end."""
    grid: tuple[int, int, int]
    """Symbolic sizes may appear here and in `params`. `Recording.resize` gives them values."""
    parts: Sequence["Dispatch"] = ()
    """If given, these dispatches run in place of this one, with its bindings, each in a submission of its own."""


class Copy(NamedTuple):
    """Copy bytes between two spans of the same size."""

    source: Span
    target: Span


@dataclass(frozen=True)
class Barrier:
    """Later commands wait for earlier ones and see what they wrote."""


@dataclass(frozen=True)
class Split:
    """A barrier that also starts a new submission, so that no submission runs long enough to trigger a watchdog."""


Command: TypeAlias = Dispatch | Copy | Barrier | Split
