"""The decoders that are timed, and their random weights.

Every matrix is stored twice, in float16 and in 4 bits, with the same values. So one reference checks all runners.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.cases import Array
from vkinfer.core.shapes import round_up

BLOCK = 32
"""Weights that share a scale."""
POSITIONS = 4096
EPSILON = 1e-5
WEIGHTS = "weights.bin"
_PAGE = 1 << 16
_STRIP = 128
_CODE_DEVIATION = 4.64


class Stored(NamedTuple):
    """Where an array lies in the file of weights."""

    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def read(self, folder: Path) -> Array:
        return np.fromfile(folder / WEIGHTS, self.dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)


@dataclass(frozen=True)
class Architecture:
    """The output's matrix is also the table of embeddings."""

    title: str
    family: Literal["gpt2", "llama"]
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.hidden // self.heads

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each product."""
        layer = {
            "qkv": (self.hidden, self.hidden + 2 * self.key_heads * self.width),
            "out": (self.hidden, self.hidden),
            "up": (self.hidden, self.inner),
            "down": (self.inner, self.hidden),
        }
        if self.family == "llama":
            layer["gate"] = layer["up"]
        layers = {f"{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()}
        return {"head": (self.hidden, self.vocabulary), **layers}

    def stored(self) -> dict[str, Stored]:
        places, offset = {}, 0
        for name, dtype, shape in self._arrays():
            places[name] = Stored(offset, dtype, shape)
            offset += round_up(places[name].nbytes, _PAGE)
        return places

    def _arrays(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        biased = self.family == "gpt2"
        for name, (inputs, outputs) in self.matrices().items():
            yield name, "float16", (inputs, outputs)
            yield f"{name}.quantized", "uint8", (outputs, inputs // BLOCK, BLOCK // 2)
            yield f"{name}.scales", "float16", (outputs, inputs // BLOCK)
            if biased and name != "head":
                yield f"{name}.bias", "float16", (outputs,)
        for number in range(2 * self.layers + 1):
            for part in ("gain", "bias")[: 1 + biased]:
                yield f"norm{number}.{part}", "float16", (self.hidden,)
        if biased:
            yield "positions", "float16", (POSITIONS, self.hidden)
        else:
            yield from ((name, "float16", (POSITIONS, self.width // 2)) for name in ("cos", "sin"))


ARCHITECTURES = {
    "gpt2": Architecture("GPT-2 small", "gpt2", 12, 768, 3072, 12, 12, 50257),
    "llama-1b": Architecture("Llama 1B", "llama", 16, 2048, 8192, 32, 8, 128256),
    "toy-gpt2": Architecture("Toy GPT-2", "gpt2", 2, 64, 128, 2, 2, 301),
    "toy-llama": Architecture("Toy Llama", "llama", 2, 64, 128, 4, 2, 320),
}


def write_weights(model: Architecture, folder: Path) -> None:
    places, matrices = model.stored(), model.matrices()
    partial = folder / f"{WEIGHTS}.partial"
    partial.write_bytes(b"")

    def write(name: str) -> None:
        random = np.random.default_rng(places[name].offset)
        if name in matrices:
            arrays = dict(
                zip((name, f"{name}.quantized", f"{name}.scales"), _matrix(*matrices[name], random), strict=True)
            )
        else:
            arrays = {name: _other(name, places[name].shape, random)}
        with partial.open("r+b") as file:
            for part, array in arrays.items():
                file.seek(places[part].offset)
                file.write(array.data)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, [name for name in places if not name.endswith((".quantized", ".scales"))]))
    partial.replace(folder / WEIGHTS)


def _matrix(inputs: int, outputs: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
    """Return a matrix that keeps its operand's variance, with its quantised values and scales."""
    blocks = inputs // BLOCK
    quantized = np.frombuffer(random.bytes(outputs * inputs // 2), np.uint8).reshape(outputs, blocks, BLOCK // 2)
    # Scales have so few bits that their products with the quantised values are exact in float16.
    unit = 2.0 ** round(math.log2(1 / (24 * _CODE_DEVIATION * math.sqrt(inputs))))
    levels = unit * np.array([-28, -25, -23, -20, 20, 23, 25, 28])
    chosen = random.integers(len(levels), size=(outputs, blocks), dtype=np.uint16)
    steps = np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1) - 8
    pairs = (levels[:, None, None] * steps).astype(np.float16).view(np.uint32).ravel()
    matrix = np.empty((inputs, outputs), np.float16)
    for start in range(0, outputs, _STRIP):
        rows = slice(start, start + _STRIP)
        matrix[:, rows] = (
            pairs.take(chosen[rows, :, None] * 256 + quantized[rows]).view(np.float16).reshape(-1, inputs).T
        )
    return matrix, quantized, levels.astype(np.float16)[chosen]


def _other(name: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if name in ("cos", "sin"):
        angles = np.arange(shape[0])[:, None] * 5e5 ** (-np.arange(shape[1]) / shape[1])
        return np.asarray(getattr(np, name)(angles), np.float16)
    return (0.02 * random.standard_normal(shape, np.float32) + name.endswith(".gain")).astype(np.float16)
