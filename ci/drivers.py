"""Provides the parts of Vulkan that a Linux machine lacks: the loader, a software driver and the validation layer."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from shaders.builder import BuildError, tools

Environment = dict[str, str]

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_OTHER_SYSTEMS = (
    "Vulkan is set up automatically only on Linux. Windows gets it with the GPU's driver; "
    "on macOS, install the Vulkan SDK, which includes MoltenVK."
)


def with_vulkan(environment: Environment, driver: str | None) -> Environment:
    """Return `environment` changed so that Vulkan has a device: that of `driver`, if one is named."""
    if sys.platform != "linux":
        if driver is not None:
            raise BuildError(f"cannot provide {driver}. {_OTHER_SYSTEMS}")
        print(f"Using this system's Vulkan, if it has one. {_OTHER_SYSTEMS}", file=sys.stderr)
        return environment

    if driver is not None or _problem(environment):
        environment = _prepend(environment, "LD_LIBRARY_PATH", _loader())
        # Containers often have a GPU's driver but no loader.
        if driver is None and _problem(environment):
            print("There is no Vulkan device, so lavapipe will run shaders on the CPU.", file=sys.stderr)
            driver = "lavapipe"
    if driver is not None:
        environment = environment | {"VK_DRIVER_FILES": str(SOFTWARE_DRIVERS[driver]())}
        # Mesa complains on every start without this directory, which only desktop logins have.
        environment.setdefault("XDG_RUNTIME_DIR", str(tools.cache_directory()))
        environment = _make_work(driver, environment)

    if environment.get("VKINFER_VALIDATE", "0") not in ("", "0") and _problem(environment, _VALIDATION_LAYER):
        # Older loaders do not know VK_ADD_LAYER_PATH.
        environment = _prepend(environment, "LD_LIBRARY_PATH", _loader())
        environment = _prepend(environment, "VK_ADD_LAYER_PATH", _validation_layer())
        environment = _make_work("the validation layer", environment, _VALIDATION_LAYER)
    return environment


def _problem(environment: Environment, *layers: str) -> str | None:
    """Return why this environment has no usable device, or None if it has one."""
    command = [sys.executable, str(Path(__file__).with_name("probe.py")), *layers]
    environment = environment | {"VK_LOADER_DEBUG": "error"}
    result = subprocess.run(command, env=environment, capture_output=True, errors="replace", check=False)
    if result.returncode == 0:
        return None
    return result.stderr.strip() or f"the probe exited with status {result.returncode}"


def _make_work(what: str, environment: Environment, *layers: str) -> Environment:
    """Return an environment in which `what` works, adding a newer C++ runtime if that is needed."""
    if _problem(environment, *layers) is None:
        return environment
    # conda-forge's builds may need a newer C++ runtime than the system's, which NumPy would load before theirs.
    runtime = _libraries("cxx-runtime", "libstdcxx>=15", "libstdc++.so.6", "libgcc_s.so.1")
    environment = _prepend(environment, "LD_LIBRARY_PATH", runtime)
    if problem := _problem(environment, *layers):
        raise BuildError(f"{what} was fetched into {tools.cache_directory()}, but does not work here:\n{problem}")
    return environment


def _prepend(environment: Environment, variable: str, directory: Path) -> Environment:
    others = [entry for entry in environment.get(variable, "").split(os.pathsep) if entry not in ("", str(directory))]
    return environment | {variable: os.pathsep.join([str(directory), *others])}


def _libraries(name: str, spec: str, *files: str) -> Path:
    """A directory with only these files of a package: conda's whole library directory would shadow the system's."""
    prefix = tools.conda_packages(name, [spec])

    def link(directory: Path) -> None:
        for file in files:
            (directory / file).symlink_to(prefix / "lib" / file)

    return tools.cached(f"{name}-links", [str(prefix), *files], link)


def _loader() -> Path:
    return _libraries("vulkan-loader", "libvulkan-loader>=1.4", "libvulkan.so.1")


def _validation_layer() -> Path:
    """A directory with the layer's manifest, rewritten to name the library by its full path."""
    prefix = tools.conda_packages("validation-layers", ["vulkan-validation-layers>=1.4"])

    def write_manifest(directory: Path) -> None:
        original = prefix / "share" / "vulkan" / "explicit_layer.d" / "VkLayer_khronos_validation.json"
        manifest = json.loads(original.read_bytes())
        manifest["layer"]["library_path"] = str(prefix / "lib" / Path(manifest["layer"]["library_path"]).name)
        (directory / original.name).write_text(json.dumps(manifest))

    return tools.cached("layer-manifest", [str(prefix)], write_manifest)


def _lavapipe() -> Path:
    return _find(tools.conda_packages("lavapipe", ["mesa-lavapipe>=25.3"]) / "share", "lvp_icd*.json")


def _swiftshader() -> Path:
    return _find(tools.cached("swiftshader", ["chromium-common"], _unpack_swiftshader), "vk_swiftshader_icd.json")


def _unpack_swiftshader(directory: Path) -> None:
    """Take SwiftShader out of Debian's Chromium. Private package lists make root unnecessary."""
    if shutil.which("apt-get") is None:
        raise BuildError("SwiftShader comes from Debian's chromium-common package, and this system has no apt-get")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists" / "partial").mkdir(parents=True)
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}"]
        print("Fetching SwiftShader from Debian", file=sys.stderr)
        tools.run([*apt, "update"], "read Debian's package lists")
        tools.run([*apt, "download", "chromium-common"], "download Debian's chromium-common", directory=scratch)
        tools.run(["dpkg", "-x", _find(scratch, "*.deb"), scratch / "files"], "unpack chromium-common")
        for file in ("vk_swiftshader_icd.json", "libvk_swiftshader.so"):
            shutil.copy(_find(scratch / "files", file), directory)


def _find(directory: Path, pattern: str) -> Path:
    for path in directory.rglob(pattern):
        return path
    raise BuildError(f"the download in {directory} has no {pattern}")


# Each function fetches its driver and returns the driver's manifest.
SOFTWARE_DRIVERS: dict[str, Callable[[], Path]] = {"lavapipe": _lavapipe, "swiftshader": _swiftshader}
