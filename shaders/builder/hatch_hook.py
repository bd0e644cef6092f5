"""Compiles the shaders whenever a wheel is built, editable or not."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path, with the checkout absent from sys.path.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from shaders.builder import BuildError, tools
from shaders.builder.build import Layout, build
from shaders.builder.glslc import find_compiler, installed_compiler


class ShaderHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        """Ask for py-rattler only when it has a compiler to fetch: it has no wheel for some platforms."""
        return [] if installed_compiler() else [tools.RATTLER]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        report = build(Layout.of_checkout(Path(self.root)), find_compiler())
        if report.failed:
            raise BuildError(report.errors())
