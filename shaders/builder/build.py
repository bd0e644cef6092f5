"""Brings a directory of SPIR-V and its manifest up to date with the sources."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shaders.builder import BuildError
from shaders.builder.files import locked, write_atomically
from shaders.builder.glslc import Compiler
from shaders.builder.reflect import reflect
from shaders.builder.variants import Variant, read_variants

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    """Where a build reads and writes."""

    sources: Path
    output: Path

    @classmethod
    def of_checkout(cls, root: Path) -> "Layout":
        return cls(root / "shaders" / "glsl", root / "vkinfer" / "_spirv")


@dataclass(frozen=True)
class Report:
    """The outcome for each selected shader: built, already up to date, or failed with a message."""

    built: list[str]
    current: list[str]
    failed: dict[str, str]

    def errors(self) -> str:
        """The failures, with a message that several variants share given once."""
        names: dict[str, list[str]] = {}
        for name, message in self.failed.items():
            names.setdefault(message, []).append(name)
        return "\n".join(f"Cannot build {', '.join(group)}:\n{message}" for message, group in names.items())


def build(layout: Layout, compiler: Compiler, names: Sequence[str] = ()) -> Report:
    """Compile what has changed among `names` (default: all). A shader that fails is removed from the manifest."""
    with locked(layout.output / ".lock"):
        variants = read_variants(layout.sources)
        previous = _read_manifest(layout.output)
        entries = {variant.name: previous[variant.name] for variant in variants if variant.name in previous}
        toolchain = _toolchain_hash(compiler)
        report = Report([], [], {})

        jobs = {}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant in _select(variants, names):
                inputs = _inputs_hash(variant, layout.sources, toolchain)
                if _is_current(entries.get(variant.name), inputs, layout.output / f"{variant.name}.spv"):
                    report.current.append(variant.name)
                else:
                    jobs[variant.name] = inputs, pool.submit(compiler.compile, variant, layout.sources)

        # Nothing is written until all have compiled, so that a running program rarely sees modules and a manifest
        # from different builds.
        modules = {}
        for name, (inputs, job) in jobs.items():
            try:
                modules[name], entry = reflect(job.result())
            except BuildError as error:
                report.failed[name] = str(error)
                entries.pop(name, None)
            else:
                report.built.append(name)
                entries[name] = {"inputs": inputs, "digest": _hash(modules[name]), **entry}
        _publish(layout.output, modules, entries)
        return report


def _select(variants: list[Variant], names: Sequence[str]) -> list[Variant]:
    """The variants with these names, or with names that continue them after a dot."""
    selected = set()
    for name in names:
        matches = [variant for variant in variants if f"{variant.name}.".startswith(f"{name}.")]
        if not matches:
            shaders = sorted({variant.name.partition(".")[0] for variant in variants})
            raise BuildError(f'no shader is named "{name}"; the shaders are {", ".join(shaders)}')
        selected.update(matches)
    return [variant for variant in variants if variant in selected or not names]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _toolchain_hash(compiler: Compiler) -> str:
    """Hash the compiler's version and this package, which decides the compiler's options and the manifest's content."""
    builder = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return _hash(compiler.version.encode() + builder)


def _inputs_hash(variant: Variant, sources: Path, toolchain: str) -> str:
    """Hash a variant and every file that its source could include, even under an #if that is false."""
    hashes: dict[Path, str] = {}
    pending = [sources / variant.source]
    while pending:
        path = pending.pop().resolve()
        if path in hashes or not path.is_file():
            continue
        text = path.read_bytes()
        hashes[path] = _hash(text)
        for name in map(os.fsdecode, _INCLUDE.findall(text)):
            pending += [path.parent / name, sources / name]
    return _hash(repr((toolchain, variant, list(hashes.values()))).encode())


def _is_current(entry: dict[str, Any] | None, inputs: str, module: Path) -> bool:
    if entry is None or entry.get("inputs") != inputs or not module.exists():
        return False
    return _hash(module.read_bytes()) == entry.get("digest")


def _read_manifest(output: Path) -> dict[str, dict[str, Any]]:
    try:
        return dict(json.loads((output / "manifest.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _publish(output: Path, modules: dict[str, bytes], entries: dict[str, dict[str, Any]]) -> None:
    for name, code in modules.items():
        write_atomically(output / f"{name}.spv", code)
    write_atomically(output / "manifest.json", json.dumps(dict(sorted(entries.items()))).encode())
    for path in output.glob("*.spv"):
        if path.stem not in entries:
            path.unlink()
