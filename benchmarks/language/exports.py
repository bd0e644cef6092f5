"""Exports language models as their users do, with Optimum or with onnxruntime-genai's builder.

    python -m benchmarks.language.exports [NAME ...]

writes the models with real weights that the tests use to the download cache, and prints their folders. It needs torch.
The exporters need different versions of transformers, so each is installed into a folder of its own in that cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

CACHE = user_cache_path("vkinfer-benchmarks")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Tool(NamedTuple):
    """`packages` are installed without their dependencies, among which is a second torch. `needs` are the others."""

    packages: Sequence[str]
    needs: Sequence[str]

    def installed(self) -> Path:
        folder = CACHE / "exporters" / f"{self.packages[0].replace('==', '-')}-{sys.implementation.cache_tag}"
        with _making(folder) as partial:
            if partial is not None:
                pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", str(partial)]
                subprocess.run([*pip, *self.needs], check=True, stdout=sys.stderr)
                subprocess.run([*pip, "--no-deps", *self.packages], check=True, stdout=sys.stderr)
        return folder

    def run(self, *arguments: str | Path) -> None:
        """Run Python with the tool's packages ahead of all others."""
        environment = os.environ | {"PYTHONPATH": str(self.installed()), "ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run([sys.executable, *arguments], check=True, stdout=sys.stderr, env=environment)


OPTIMUM = Tool(["optimum-onnx==0.1.0", "optimum==2.1.0", "accelerate==1.16.0"], ["transformers==4.57.6", "psutil"])
GENAI = Tool(["onnxruntime-genai==0.18.0", "onnx_ir==1.2.0"], ["transformers==5.17.*"])
EXPORTS = {
    "gpt2": ("openai-community/gpt2", OPTIMUM, "text-generation-with-past"),
    "SmolLM2-135M-Instruct": (SMOLLM, OPTIMUM, "text-generation-with-past"),
    "SmolLM2-genai-int4": (SMOLLM, GENAI, "int4"),
    "t5-small": ("google-t5/t5-small", OPTIMUM, "text2text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", OPTIMUM, "automatic-speech-recognition-with-past"),
}
"""The model on the hub, the exporter, and its task or precision."""


@contextmanager
def _making(folder: Path) -> Iterator[Path | None]:
    """Yield where to make a folder, which appears only when it is complete, or None if it is there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = None if folder.is_dir() else Path(scratch) / "partial"
        yield partial
        if partial is not None:
            partial.replace(folder)


def exported(name: str) -> Path:
    """Return the folder of one of `EXPORTS`, making it if need be."""
    folder = CACHE / "exports" / name
    with _making(folder) as partial:
        if partial is not None:
            _export(*EXPORTS[name], partial)
    return folder


def _export(model: str, tool: Tool, kind: str, target: Path) -> None:
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.jinja", "*.txt", "*.model", "model.safetensors"]
    source = snapshot_download(model, allow_patterns=files, ignore_patterns="*/*")
    if tool is OPTIMUM:
        tool.run("-m", "optimum.exporters.onnx", "--model", source, "--task", kind, target)
        return
    # As a script, the builder needs none of its package's native libraries.
    builder = tool.installed() / "onnxruntime_genai" / "models" / "builder.py"
    options = ["--precision", kind, "--execution_provider", "cpu", "--extra_options", "hf_token=false"]
    tool.run(builder, "--input", source, "--output", target, "--cache_dir", target.parent, *options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(EXPORTS)}")
    names = parser.parse_args().names or list(EXPORTS)
    if unknown := [name for name in names if name not in EXPORTS]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(EXPORTS)}")
    for name in names:
        print(exported(name))
