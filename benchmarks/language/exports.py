"""Exports language models as their users do, with Optimum or with onnxruntime-genai's builder.

    python -m benchmarks.language.exports [NAME ...]

writes the models with real weights that the tests use to the download cache, and prints their folders.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

FOLDER = user_cache_path("vkinfer-benchmarks") / "exports"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Exporter(NamedTuple):
    package: str
    options: Sequence[str]

    @property
    def is_installed(self) -> bool:
        return all(find_spec(package) for package in ("torch", self.package))

    def export(self, source: str | Path, target: Path) -> None:
        """Convert a folder, or a model on the hub. `target` appears only when it is complete."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            partial = Path(scratch) / "export"
            if self.package == "optimum":
                command = ["-m", "optimum.exporters.onnx", "--model", str(source), str(partial)]
            else:
                # As a script, the builder needs none of its package's native libraries.
                spec = find_spec(self.package)
                assert spec is not None and spec.origin is not None
                builder = Path(spec.origin).parent / "models" / "builder.py"
                command = [str(builder), "--input", str(source), "--output", str(partial), "--cache_dir", scratch]
            subprocess.run([sys.executable, *command, *self.options], check=True, stdout=sys.stderr)
            partial.replace(target)


def optimum(task: str = "text-generation", *options: str) -> Exporter:
    return Exporter("optimum", ["--task", f"{task}-with-past", *options])


def genai(precision: str, provider: str, *extras: str) -> Exporter:
    options = ["--precision", precision, "--execution_provider", provider, "--extra_options", "hf_token=false"]
    return Exporter("onnxruntime_genai", [*options, *extras])


EXPORTS = {
    "gpt2": ("openai-community/gpt2", optimum()),
    "SmolLM2-135M-Instruct": (SMOLLM, optimum()),
    "SmolLM2-float16": (SMOLLM, optimum("text-generation", "--dtype", "fp16")),
    "SmolLM2-genai-int4": (SMOLLM, genai("int4", "cpu")),
    "t5-small": ("google-t5/t5-small", optimum("text2text-generation")),
    "whisper-tiny": ("openai/whisper-tiny", optimum("automatic-speech-recognition")),
}


def exported(name: str) -> Path:
    """Return the folder of one of `EXPORTS`, making it if need be."""
    if not (FOLDER / name).is_dir():
        from huggingface_hub import snapshot_download

        source, exporter = EXPORTS[name]
        files = ["*.json", "*.jinja", "*.txt", "*.model", "model.safetensors"]
        exporter.export(snapshot_download(source, allow_patterns=files, ignore_patterns="*/*"), FOLDER / name)
    return FOLDER / name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(EXPORTS)}")
    names = parser.parse_args().names or list(EXPORTS)
    if unknown := [name for name in names if name not in EXPORTS]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(EXPORTS)}")
    for name in names:
        print(exported(name))
