"""Switches and numbers that the environment may set."""

import contextlib
import os

from vkinfer.core.errors import InputError


def is_switched_on(name: str) -> bool:
    return os.environ.get(name, "") not in ("", "0")


def positive_setting(name: str, default: float, unit: str = "seconds") -> float:
    setting = os.environ.get(name)
    if not setting:
        return default
    with contextlib.suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise InputError(f"{name} is {setting!r}; it must be a positive number of {unit}.")
