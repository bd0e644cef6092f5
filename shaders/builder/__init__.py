"""Compiles GLSL to SPIR-V and reflects its interface. It runs before anything is installed, so it needs only Python."""


class BuildError(Exception):
    """An error in a shader, in its variants block or in the toolchain. The message is meant for the user."""
