import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from shaders.builder import BuildError
from shaders.builder.glslc import find_compiler, probe
from vkinfer.core.errors import Error
from vkinfer.gpu.shaders.manifest import shader_names

EMPTY_MAIN = "void main() {}"
TILE_SOURCE = f'#include "size.glsl"\n{EMPTY_MAIN}'
TILE_VARIANTS = """
[tile]
defines = { ROWS = 1 }
axes.width = { narrow = { COLUMNS = 2 }, wide = { COLUMNS = 8 } }
axes.height = { flat = {}, tall = { ROWS = 4 } }
"""
TILES = ["tile.narrow.flat", "tile.narrow.tall", "tile.wide.flat", "tile.wide.tall"]


@pytest.fixture
def project(project):
    project.write_shader("plain.comp", EMPTY_MAIN, "[plain]")
    project.write_shader("tiled/tile.comp", TILE_SOURCE, TILE_VARIANTS)
    project.write(
        "size.glsl",
        '#include "depth.glsl"\nlayout(local_size_x = COLUMNS, local_size_y = ROWS, local_size_z = DEPTH) in;\n',
    )
    project.write("depth.glsl", "#define DEPTH 1\n")
    return project


def test_axes_multiply_and_override_the_common_defines(project):
    assert project.build().built == ["plain", *TILES]
    assert [project.load(name).workgroup_size({}) for name in TILES] == [(2, 1, 1), (2, 4, 1), (8, 1, 1), (8, 4, 1)]


def test_only_shaders_whose_inputs_changed_are_rebuilt(project):
    project.build()
    project.write("depth.glsl", "#define DEPTH 1\n")
    assert project.build().built == []

    project.write("depth.glsl", "#define DEPTH 2\n")
    assert project.build().built == TILES
    assert project.load("tile.wide.tall").workgroup_size({}) == (8, 4, 2)

    # The variants block is part of the source, so editing it rebuilds every variant of that file.
    project.write_shader("tiled/tile.comp", TILE_SOURCE, TILE_VARIANTS.replace("COLUMNS = 8", "COLUMNS = 16"))
    assert project.build().built == TILES
    assert project.load("tile.wide.tall").workgroup_size({}) == (16, 4, 2)

    project.compiler = dataclasses.replace(project.compiler, version="newer")
    assert project.build().current == []


def test_names_select_a_subset_and_leave_the_rest(project):
    assert project.build("tile.wide").built == TILES[2:]
    assert project.build("plain").built == ["plain"]
    assert shader_names(project.layout.output) == ("plain", *TILES[2:])
    with pytest.raises(BuildError, match='no shader is named "til"'):
        project.build("til")


def test_a_broken_shader_is_reported_by_file_and_line_and_the_others_still_build(project):
    project.build()
    project.write("depth.glsl", "#define DEPTH 1\n\nfloat broken = undeclared;\n")
    project.write_shader("plain.comp", f"layout(local_size_x = 5) in;\n{EMPTY_MAIN}", "[plain]")
    report = project.build()
    assert list(report.failed) == TILES
    assert report.errors().count("depth.glsl:3: error: 'undeclared'") == 1
    assert project.load("plain").workgroup_size({}) == (5, 1, 1)
    with pytest.raises(Error, match="tile.wide.tall.*build_shaders.py"):
        project.load("tile.wide.tall")


def test_modules_of_a_deleted_shader_are_removed(project):
    project.build()
    (project.layout.sources / "tiled" / "tile.comp").unlink()
    project.build()
    assert shader_names(project.layout.output) == ("plain",)
    assert [path.name for path in project.layout.output.glob("*.spv")] == ["plain.spv"]


@pytest.mark.parametrize("file", ["plain.spv", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"junk"), lambda path: path.unlink()])
def test_damaged_output_is_refused_and_then_rebuilt(project, file, damage):
    project.build("plain")
    damage(project.layout.output / file)
    with pytest.raises(Error, match="build_shaders.py"):
        project.load("plain")
    assert project.build("plain").built == ["plain"]


def test_concurrent_builds_lose_nothing(project):
    with ThreadPoolExecutor(len(TILES)) as pool:
        list(pool.map(project.build, TILES))
    assert project.build("tile").current == TILES


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("[a", "plain.comp: Expected"),
        ("", "plain.comp names no variant"),
        ("defines = 1", r"\[defines\] must be a table"),
        ("[a]\ndefine = {}", "unknown keys"),
        ("[a]\ndefines = { SIZES = [1] }", "SIZES must be a number, boolean or string"),
        ("[a]\naxes.size = {}", "axes.size has no options"),
        ("[a]\naxes.size = { small = 1 }", "axes.size.small must be a table"),
        ('["a.b"]', "names may hold only"),
    ],
)
def test_a_faulty_variants_block_is_explained(project, block, message):
    project.write_shader("plain.comp", EMPTY_MAIN, block)
    with pytest.raises(BuildError, match=message):
        project.build()


def test_a_shader_without_a_variants_block_is_refused(project):
    project.write("forgotten.comp", f"#version 450\n{EMPTY_MAIN}\n")
    with pytest.raises(BuildError, match=r"forgotten.comp names no variant: end it with the lines `/\* variants`"):
        project.build()


def test_a_name_declared_in_two_files_is_refused_with_both_files(project):
    project.write_shader("second.comp", EMPTY_MAIN, "[plain]")
    with pytest.raises(BuildError, match='second.comp: "plain" is also a variant of plain.comp'):
        project.build()


def test_one_file_may_declare_several_shaders(project):
    block = "[one]\ndefines = { SIZE = 1 }\n[two]\ndefines = { SIZE = 2 }"
    project.write_shader("plain.comp", f"layout(local_size_x = SIZE) in;\n{EMPTY_MAIN}", block)
    assert project.build("one", "two").built == ["one", "two"]
    assert [project.load(name).workgroup_size({}) for name in ("one", "two")] == [(1, 1, 1), (2, 1, 1)]


def test_a_compiler_that_does_not_run_is_not_used(tmp_path, monkeypatch):
    assert probe(tmp_path / "glslc") is None
    monkeypatch.setenv("VKINFER_GLSLC", str(tmp_path / "glslc"))
    with pytest.raises(BuildError, match="VKINFER_GLSLC"):
        find_compiler()
