import pytest

from shaders.builder.build import Layout, build
from shaders.builder.glslc import find_compiler
from vkinfer.gpu.shaders.manifest import load_shader


class Project:
    """A scratch checkout with shaders of its own."""

    def __init__(self, root, compiler):
        self.layout = Layout.of_checkout(root)
        self.compiler = compiler
        self.layout.sources.mkdir(parents=True)

    def write(self, name, text):
        path = self.layout.sources / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    def write_shader(self, name, source, variants):
        self.write(name, f"#version 450\n{source}\n\n/* variants\n{variants}\n*/\n")

    def build(self, *names):
        return build(self.layout, self.compiler, names)

    def load(self, name):
        return load_shader.__wrapped__(name, self.layout.output)

    def build_one(self, declarations, body="", target="vulkan1.1"):
        self.write_shader("one.comp", f"{declarations}\nvoid main() {{ {body} }}", f'[one]\ntarget = "{target}"')
        return self.build()

    def shader(self, declarations, body="", target="vulkan1.1"):
        assert self.build_one(declarations, body, target).failed == {}
        return self.load("one")


@pytest.fixture(scope="session")
def compiler():
    return find_compiler()


@pytest.fixture
def project(tmp_path, compiler):
    return Project(tmp_path, compiler)
