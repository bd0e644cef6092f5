"""Install vkinfer outside the checkout in each way that users do, and run a model.

The installs share one environment, made with the oldest supported Python that can be found.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST = "3.10"
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "_spirv", "dist")

PROGRAM = """
import sys, pathlib, numpy as np, vkinfer
from onnx import parser
package = pathlib.Path(vkinfer.__file__).parent
assert pathlib.Path(sys.prefix) in package.parents and (package / "py.typed").exists(), package
model = parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    g (float[2, 2] x) => (float[2, 2] y) { p = MatMul(x, x)  y = Relu(p) }''')
[y] = vkinfer.InferenceSession(model).run(None, {"x": np.float32([[1, 2], [-3, 4]])})
assert y.tolist() == [[0, 10], [0, 10]], y
from importlib.metadata import entry_points
assert "vkinfer" in entry_points(group="torch_dynamo_backends").names
assert (vkinfer.tensor(y) + 1).sum().item() == 24
"""
IMPORT_ALL = """
import importlib, pkgutil, sys, vkinfer
for module in pkgutil.walk_packages(vkinfer.__path__, "vkinfer."):
    if module.name not in sys.argv[1:]:
        importlib.import_module(module.name)
"""
NEEDING_EXTRAS = (
    "vkinfer.generation.chat",
    "vkinfer.generation.constraint",
    "vkinfer.generation.markers",
    "vkinfer.generation.vocabulary",
    "vkinfer.generation.checkpoints.gguf_files",
    "vkinfer.generation.checkpoints.gguf_tokenizer",
    "vkinfer.generation.loading.gguf_folder",
    *(f"vkinfer.serving.{name}" for name in ("app", "bodies", "chat", "completions", "embeddings", "encoder")),
    *(f"vkinfer.serving.{name}" for name in ("guard", "responses", "server", "transcriptions")),
)
NEEDING_TORCH = (
    *(f"vkinfer.pytorch.{name}" for name in ("arrays", "backend", "decompositions", "execution", "graph_breaks")),
    *(f"vkinfer.pytorch.{name}" for name in ("results", "storages", "translation", "weights")),
)
"""These two list the only modules that may need an extra to be imported."""


def run(*command: str | Path, directory: Path) -> None:
    """Run a command quietly, with nothing of the checkout on its path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")


def oldest_python() -> str:
    """Find the oldest supported Python on PATH or in pyenv, or else return this one."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for found in (shutil.which(f"python{OLDEST}"), *pyenv.glob(f"versions/{OLDEST}.*/bin/python")):
        if (
            found
            and subprocess.run([found, "-c", "import ensurepip"], capture_output=True, check=False).returncode == 0
        ):
            return str(found)
    return sys.executable


def sources(scratch: Path) -> Iterator[tuple[str, str | Path]]:
    """Build each kind of package that pip can install, from the files as they are now, committed or not."""
    tree = scratch / "vkinfer"
    shutil.copytree(ROOT, tree, ignore=NOT_SOURCE)
    shutil.copy(ROOT / ".gitignore", tree)
    shutil.unpack_archive(shutil.make_archive(str(scratch / "source"), "zip", tree), scratch / "unpacked source")
    for command in (["init"], ["add", "."], ["-c", "user.name=ci", "-c", "user.email=ci@invalid", "commit", "-m", "."]):
        run("git", *command, directory=tree)
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", directory=tree)
    yield "a wheel", next((scratch / "dist").glob("*.whl"))
    yield "an sdist", next((scratch / "dist").glob("*.tar.gz"))
    yield "a git URL", f"git+{tree.as_uri()}"
    yield "an unpacked zip", scratch / "unpacked source"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, python = Path(name).resolve(), oldest_python()
        home = scratch / "home"
        home.mkdir()
        run(python, "-m", "venv", "environment", directory=home)
        scripts = home / "environment" / ("Scripts" if sys.platform == "win32" else "bin")
        for kind, source in sources(scratch):
            run(scripts / "pip", "install", "--no-compile", source, directory=home)
            run(scripts / "python", "-c", PROGRAM + IMPORT_ALL, *NEEDING_EXTRAS, *NEEDING_TORCH, directory=home)
            run(scripts / "vkinfer", "devices", directory=home)
            run(scripts / "pip", "uninstall", "--yes", "vkinfer", directory=home)
            print(f"From {kind}, it installs and runs a model on {python}", flush=True)
        wheel = next((scratch / "dist").glob("*.whl"))
        run(scripts / "pip", "install", "--no-compile", f"{wheel}[serve]", directory=home)
        run(scripts / "python", "-c", IMPORT_ALL, *NEEDING_TORCH, directory=home)


if __name__ == "__main__":
    main()
