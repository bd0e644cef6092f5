"""Finds or fetches a GLSL compiler that knows cooperative matrices of bfloat16, and runs it."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from shaders.builder import BuildError, tools
from shaders.builder.variants import Variant

_SHADERC = "shaderc>=2025.2"
_PROBE = """#version 450
#extension GL_EXT_bfloat16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
layout(binding = 0) buffer Values { float values[]; };
void main() {
    coopmat<float, gl_ScopeSubgroup, 8, 8, gl_MatrixUseAccumulator> tile;
    coopMatLoad(tile, values, 0, 8, gl_CooperativeMatrixLayoutRowMajor);
}
"""


@dataclass(frozen=True)
class Compiler:
    """A glslc executable that passed the probe."""

    path: Path
    version: str

    def compile(self, variant: Variant, sources: Path) -> bytes:
        """Return the variant's SPIR-V, or raise with glslc's `file:line: error` messages."""
        # No -O: drivers must see specialisation constants before inlining, and reflection needs the names.
        options = [f"--target-env={variant.target}", f"-I{sources}"]
        options += [f"-D{name}={value}" for name, value in variant.defines]
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "shader.spv"
            command = [str(self.path), *options, str(sources / variant.source), "-o", str(output)]
            result = subprocess.run(command, capture_output=True, errors="replace", check=False)
            if result.returncode != 0:
                raise BuildError(result.stderr.strip() or f"glslc exited with status {result.returncode}")
            return output.read_bytes()


def probe(path: str | Path) -> Compiler | None:
    """Return the compiler at `path` if it runs and is recent enough."""
    command = [str(path), "--target-env=vulkan1.3", "-fshader-stage=compute", "-o", "-", "-"]
    try:
        subprocess.run(command, input=_PROBE.encode(), capture_output=True, check=True)
        version = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return Compiler(Path(path), version)


def installed_compiler() -> Compiler | None:
    """The compiler that VKINFER_GLSLC names, or else a recent one on PATH."""
    if chosen := os.environ.get("VKINFER_GLSLC"):
        compiler = probe(chosen)
        if compiler is None:
            raise BuildError(f"VKINFER_GLSLC={chosen} does not run, or cannot compile GL_EXT_bfloat16")
        return compiler
    path = shutil.which("glslc")
    return probe(path) if path else None


def find_compiler() -> Compiler:
    """An installed compiler, or else conda-forge's."""
    if compiler := installed_compiler():
        return compiler
    advice = "Put a glslc that supports GL_EXT_bfloat16 on PATH; the Vulkan SDK has one."
    try:
        prefix = tools.conda_packages("shaderc", [_SHADERC])
    except BuildError as error:
        raise BuildError(f"{error}\n{advice}") from error
    path = prefix / ("Library/bin/glslc.exe" if sys.platform == "win32" else "bin/glslc")
    if compiler := probe(path):
        return compiler
    raise BuildError(f"{path} does not run. Delete {prefix} to fetch it again. {advice}")
