"""Validates the settings of layers, optimisers and training. The results are plain Python, which JSON can hold."""

import math
from collections.abc import Callable
from dataclasses import fields
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from vkinfer.core.arguments import check_integer
from vkinfer.core.errors import InputError

Check = Callable[[str, Any], Any]


def real(name: str, value: Any, below: float = math.inf) -> float:
    """Accept a number from zero up to, but not including, `below`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        raise InputError(f"{name} must be a number in [0, {below:g}), not {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """Accept a number in [0, 1)."""
    return real(name, value, 1)


def flag(name: str, value: Any) -> bool:
    """Accept True or False."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """Accept a height and a width, or one integer for both."""
    both = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return check_integer(name, both[0], least), check_integer(name, both[1], least)


def margins(name: str, value: Any) -> tuple[int, int]:
    """Accept a pair that may hold zeros."""
    return pair(name, value, 0)


class Settings:
    """The base of frozen dataclasses whose fields are each validated and normalised by their entry in `_checks`."""

    _checks: ClassVar[dict[str, Check]] = {}

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            checked = self._checks[field.name](f"{type(self).__name__}'s {field.name}", getattr(self, field.name))
            object.__setattr__(self, field.name, checked)
