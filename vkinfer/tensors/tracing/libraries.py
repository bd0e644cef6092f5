"""Tells a program's own code from library code, and lists the library calls that a replay cannot reproduce."""

import enum
import functools
import pickle
import random
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
"""The classes of random number generators. Comparing their states shows whether a trace drew from them."""

SEEDED = frozenset(["default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"])
"""Called without arguments, these take their seed from the system."""

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
UNREPEATABLE = frozenset(
    [
        *_CLOCKS,
        *[f"{clock}_ns" for clock in _CLOCKS],
        *("datetime.now", "datetime.utcnow", "datetime.today", "date.today", "localtime", "gmtime"),
        *("urandom", "getrandom", "uuid1", "uuid4", "SystemRandom", "randbelow", "token_bytes"),
    ]
)
"""The qualified names of clocks and sources of entropy in the standard library."""

READERS = frozenset(
    [
        *("open", "input", "eval", "exec", "globals", "getenv", "import_module", "__import__"),
        *("load", "loadtxt", "genfromtxt", "fromfile", "memmap"),
    ]
)
"""Functions of the standard library and NumPy that read something that no guard can check, such as a file."""

READING_METHODS = frozenset(["read_text", "read_bytes"])
"""Methods that read a file."""

REFLECTION = frozenset(
    ["getattr", "setattr", "hasattr", "vars", "dir", "asdict", "astuple", "attrgetter", "methodcaller"]
)
"""Functions that access attributes whose names need not appear in the code."""

PURE_PACKAGES = frozenset(
    [
        *("abc", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "functools"),
        *("itertools", "math", "ml_dtypes", "numpy", "operator", "types", "typing", "vkinfer"),
    ]
)
"""Packages whose functions depend only on their arguments, except for `print` and the functions listed above."""


class Origin(enum.Enum):
    """Where code comes from."""

    PROGRAM = enum.auto()
    """The user's own code."""
    INSTALLED = enum.auto()
    """A package in site-packages."""
    STANDARD = enum.auto()
    """The standard library, NumPy or vkinfer."""


def package_of(module: object) -> str:
    """Return the first part of a module's name."""
    return str(module).partition(".")[0]


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Return the origin of the module with these globals."""
    return _origin(package_of(namespace.get("__name__")), str(namespace.get("__file__")))


@functools.cache
def _origin(package: str, file: str) -> Origin:
    if package in ("numpy", "ml_dtypes", "vkinfer") or package in sys.builtin_module_names:
        return Origin.STANDARD
    path = PurePath(file)
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Origin.INSTALLED
    beside_python = any(map(path.is_relative_to, (sysconfig.get_path("stdlib"), sys.base_exec_prefix)))
    return Origin.STANDARD if package in sys.stdlib_module_names and beside_python else Origin.PROGRAM


def state_of(generator: Any) -> Any:
    """Return something that changes whenever one of `GENERATORS` is drawn from."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return pickle.dumps(bits.state), getattr(bits.seed_seq, "n_children_spawned", 0)
