"""Fetches tools that the machine lacks into a per-user cache. Nothing outside that cache is changed."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shaders.builder import BuildError
from shaders.builder.files import locked

RATTLER = "py-rattler>=0.22"


def cache_directory() -> Path:
    """Where tools are kept: VKINFER_TOOLS_DIR, or vkinfer-tools in the user's cache."""
    if chosen := os.environ.get("VKINFER_TOOLS_DIR"):
        return Path(chosen).resolve()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "vkinfer-tools"


def run(
    command: Sequence[str | Path],
    purpose: str,
    environment: Mapping[str, str] | None = None,
    directory: Path | None = None,
) -> None:
    """Run a command quietly. If it fails, raise with its output."""
    try:
        result = subprocess.run(
            command, env=environment, cwd=directory, capture_output=True, errors="replace", check=False
        )
    except OSError as error:
        raise BuildError(f"could not {purpose}: {error}") from error
    if result.returncode != 0:
        raise BuildError(f"could not {purpose}:\n{(result.stdout + result.stderr).strip()[-2000:]}")


def cached(name: str, recipe: Sequence[str], install: Callable[[Path], None]) -> Path:
    """Return a directory that `install` has filled, calling it only if this recipe has never been completed."""
    key = hashlib.sha256("\n".join(recipe).encode()).hexdigest()[:8]
    directory = cache_directory() / f"{name}-{key}"
    complete = directory / ".complete"
    if complete.exists():
        return directory
    with locked(directory.with_suffix(".lock")):
        if not complete.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            install(directory)
            complete.touch()
    return directory


def python_package(name: str, requirement: str) -> Path:
    """Install a package from PyPI into the cache, and return the directory to import it from."""

    def install(directory: Path) -> None:
        print(f"Fetching {name} with pip into {directory}", file=sys.stderr)
        run([sys.executable, "-m", "pip", "install", "--target", directory, requirement], f"install {requirement}")

    return cached(name, [requirement, sys.version], install)


def conda_packages(name: str, specs: Sequence[str]) -> Path:
    """Install packages from conda-forge into the cache, and return their prefix. Conda itself is not needed."""

    def install(prefix: Path) -> None:
        print(f"Fetching {name} from conda-forge into {prefix}", file=sys.stderr)
        environment = dict(os.environ)
        if importlib.util.find_spec("rattler") is None:
            environment["PYTHONPATH"] = str(python_package("py-rattler", RATTLER))
        script = Path(__file__).with_name("conda_install.py")
        purpose = f"install {', '.join(specs)} from conda-forge"
        run([sys.executable, script, cache_directory() / "conda", prefix, *specs], purpose, environment)

    return cached(name, specs, install)
