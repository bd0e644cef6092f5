import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from shaders.builder.variants import read_variants

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project, with one small shader in place of the real ones so that it builds quickly."""
    root = tmp_path / "checkout"
    for name in ("vkinfer", "shaders"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__", "_spirv", "glsl"))
    for name in ("pyproject.toml", "build_shaders.py", "LICENSE", "README.md", ".gitignore"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, root)
    (root / "shaders" / "glsl").mkdir()
    write_shader(root, "layout(local_size_x = 7) in;")
    return root


def write_shader(root, line):
    source = f"#version 450\n{line}\nvoid main() {{}}\n/* variants\n[small]\n*/\n"
    (root / "shaders" / "glsl" / "small.comp").write_text(source)


def python(*arguments, directory, **variables):
    environment = os.environ | {"PYTHONPATH": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)


def test_a_wheel_built_from_the_sdist_holds_the_shaders_and_imports_without_a_compiler(checkout, tmp_path):
    result = python("-m", "build", "--no-isolation", "--skip-dependency-check", directory=checkout)
    assert result.returncode == 0, result.stdout + result.stderr
    [wheel] = (checkout / "dist").glob("vkinfer-*-py3-none-any.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert sorted(path.name for path in (site / "vkinfer" / "_spirv").iterdir()) == ["manifest.json", "small.spv"]
    assert (site / "vkinfer" / "py.typed").exists()
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["vkinfer"]

    script = "import vkinfer.gpu.shaders.manifest as m; print(m.__file__, m.load_shader('small').workgroup_size({}))"
    result = python("-c", script, directory=tmp_path, PYTHONPATH=str(site), PATH="")
    assert result.stdout.strip() == f"{site / 'vkinfer' / 'gpu' / 'shaders' / 'manifest.py'} (7, 1, 1)", result.stderr


@pytest.mark.parametrize(
    "command", [["build_shaders.py"], ["-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]]
)
def test_a_broken_shader_fails_the_command_with_its_file_and_line(checkout, command):
    write_shader(checkout, "float broken = undeclared;")
    result = python(*command, directory=checkout)
    assert result.returncode == 1
    assert "small.comp:2: error" in result.stdout + result.stderr


def test_every_shader_source_declares_a_variant():
    sources = ROOT / "shaders" / "glsl"
    listed = {variant.source for variant in read_variants(sources)}
    assert {path.relative_to(sources).as_posix() for path in sources.rglob("*.comp")} == listed
