"""Compile shaders/glsl to SPIR-V in vkinfer/_spirv, with a manifest of each shader's interface."""

import argparse
import sys
from pathlib import Path

from shaders.builder import BuildError
from shaders.builder.build import Layout, build
from shaders.builder.glslc import find_compiler


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="build only this shader, or all its variants")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")
    arguments = parser.parse_args()
    try:
        report = build(Layout.of_checkout(Path(__file__).resolve().parent), find_compiler(), arguments.names)
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if report.failed:
        print(report.errors(), file=sys.stderr)
    if not arguments.quiet:
        print(f"Shaders: {len(report.built)} built, {len(report.current)} up to date, {len(report.failed)} failed")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
