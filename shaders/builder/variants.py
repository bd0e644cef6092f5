"""Expands variants.toml into the list of shader modules."""

import importlib.util
import itertools
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shaders.builder import BuildError, tools

_KEYS = ("source", "defines", "target", "axes")


@dataclass(frozen=True)
class Variant:
    """One module: a source under the GLSL directory, and how to compile it."""

    name: str
    source: str
    target: str
    defines: tuple[tuple[str, str], ...]


def read_variants(path: Path) -> list[Variant]:
    """Every variant in the table, in the table's order."""
    try:
        table = _parse_toml(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BuildError(f"{path}: {error}") from error
    return [variant for name, entry in table.items() for variant in _expand(name, entry, f"{path}: [{name}]")]


def _parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        if importlib.util.find_spec("tomli") is None:
            sys.path.append(str(tools.python_package("tomli", "tomli")))
        import tomli as tomllib
    return dict(tomllib.loads(text))


def _expand(name: str, entry: Any, where: str) -> list[Variant]:
    if unknown := _table(entry, where).keys() - set(_KEYS):
        raise BuildError(f"{where} has unknown keys {sorted(unknown)}; the keys are {', '.join(_KEYS)}")
    if not isinstance(entry.get("source"), str):
        raise BuildError(f'{where} needs source = "family/file.comp"')
    axes = []
    for axis, options in _table(entry.get("axes", {}), f"{where} axes").items():
        if not _table(options, f"{where} axes.{axis}"):
            raise BuildError(f"{where} axes.{axis} has no options")
        axes.append([(option, _defines(macros, f"{where} axes.{axis}.{option}")) for option, macros in options.items()])

    variants = []
    for choices in itertools.product(*axes):
        parts = [name]
        defines = _defines(entry.get("defines", {}), f"{where} defines")
        for option, macros in choices:
            parts.append(option)
            defines.update(macros)
        if not all(re.fullmatch(r"[\w-]+", part) for part in parts):
            raise BuildError(f"{where}: names may hold only letters, digits, _ and -, but got {parts}")
        target = entry.get("target", "vulkan1.1")
        variants.append(Variant(".".join(parts), entry["source"], target, tuple(defines.items())))
    return variants


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BuildError(f"{where} must be a table, not {value!r}")
    return value


def _defines(macros: Any, where: str) -> dict[str, str]:
    defines = {}
    for name, value in _table(macros, where).items():
        if not isinstance(value, int | float | str):
            raise BuildError(f"{where}: {name} must be a number, boolean or string, not {value!r}")
        # The preprocessor's #if knows 1 and 0, but not true and false.
        defines[name] = str(int(value) if isinstance(value, bool) else value)
    return defines
