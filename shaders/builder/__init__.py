"""Compiles GLSL to SPIR-V and reflects its interface. It runs before anything is installed, so it needs only Python."""


class BuildError(Exception):
    """A shader, the table of variants or the toolchain is at fault. The message is meant for the user."""
