"""Lists the SPIR-V modules to build. Each `.comp` file ends with a comment that declares its variants, in TOML:

    /* variants
    [blur]
    defines = { WIDTH = 4 }
    axes.size = { small = { INPUTS = 3 }, large = { INPUTS = 7 } }
    */

Every combination of one option from each axis is a module, here `blur.small` and `blur.large`.
"""

import importlib.util
import itertools
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shaders.builder import BuildError, tools

_KEYS = ("defines", "target", "axes")
_BLOCK = re.compile(r"^/\* variants$(.*?)^\*/", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Variant:
    """One SPIR-V module: its source's path under the GLSL directory, and the target and macros to compile it with."""

    name: str
    source: str
    target: str
    defines: tuple[tuple[str, str], ...]


def read_variants(sources: Path) -> list[Variant]:
    """Return the variants of every shader under the GLSL directory."""
    variants: dict[str, Variant] = {}
    for path in sorted(sources.rglob("*.comp")):
        for name, entry in _read_block(path).items():
            for variant in _expand(name, path.relative_to(sources).as_posix(), entry, f"{path}: [{name}]"):
                if variants.setdefault(variant.name, variant) is not variant:
                    raise BuildError(f'{path}: "{variant.name}" is also a variant of {variants[variant.name].source}')
    return list(variants.values())


def _read_block(path: Path) -> dict[str, Any]:
    try:
        block = _BLOCK.search(path.read_text(encoding="utf-8"))
        table = _parse_toml(block[1]) if block else {}
    except (OSError, ValueError) as error:
        raise BuildError(f"{path}: {error}") from error
    if not table:
        raise BuildError(f"{path} names no variant: end it with the lines `/* variants`, `[NAME]` and `*/`")
    return table


def _parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        if importlib.util.find_spec("tomli") is None:
            sys.path.append(str(tools.python_package("tomli", "tomli")))
        import tomli as tomllib
    return dict(tomllib.loads(text))


def _expand(name: str, source: str, entry: Any, where: str) -> list[Variant]:
    """Return the variants of one table in a variants block. `where` locates the table in error messages."""
    if unknown := _table(entry, where).keys() - set(_KEYS):
        raise BuildError(f"{where} has unknown keys {sorted(unknown)}; the keys are {', '.join(_KEYS)}")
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
        variants.append(Variant(".".join(parts), source, target, tuple(defines.items())))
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
