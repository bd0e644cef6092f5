"""The decoders in PyTorch: in float16 with a static cache and CUDA graphs, and in float32 as the reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Array
from benchmarks.language.architectures import EPSILON, Architecture
from benchmarks.language.runners import Chosen
from benchmarks.runners.torch_cuda import capture, require_cuda
from vkinfer.core.shapes import round_up

check = require_cuda


class _Network:
    def __init__(self, model: Architecture, folder: Path, dtype: Any) -> None:
        self.model, self.dtype = model, dtype
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._weights = {
            name: torch.from_numpy(stored.read(folder)).to(self.device).to(dtype)
            for name, stored in model.stored().items()
            if not name.endswith((".quantized", ".scales"))
        }
        for name in model.matrices():
            self._weights[name] = self._weights[name].T.contiguous()
        if model.family == "llama":
            cos, sin = self._weights["cos"], self._weights["sin"]
            self._weights |= {"cos": torch.cat([cos, cos], 1), "sin": torch.cat([-sin, sin], 1)}

    def new_caches(self, capacity: int) -> Tensor:
        shape = (self.model.layers, 2, 1, self.model.key_heads, capacity, self.model.width)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def logits(self, tokens: Tensor, positions: Tensor, caches: Tensor) -> Tensor:
        """Return the last token's logits. Several tokens are a prompt, which starts the caches."""
        weights, is_llama = self._weights, self.model.family == "llama"
        x = weights["head"][tokens]
        angles = [weights[name][positions] for name in ("cos", "sin") if is_llama]
        if not is_llama:
            x = x + weights["positions"][positions]
        hidden = torch.arange(caches.shape[-2], device=self.device) > positions[-1:]
        mask = torch.zeros_like(hidden, dtype=self.dtype).masked_fill(hidden, -torch.inf)[None, None, None]
        for layer in range(self.model.layers):
            packed = self._product(f"{layer}.qkv", self._norm(2 * layer, x))
            x = x + self._product(f"{layer}.out", self._attend(packed, angles, positions, caches[layer], mask))
            normed = self._norm(2 * layer + 1, x)
            up = self._product(f"{layer}.up", normed)
            if is_llama:
                inner = functional.silu(self._product(f"{layer}.gate", normed)) * up
            else:
                inner = functional.gelu(up, approximate="tanh")
            x = x + self._product(f"{layer}.down", inner)
        return self._product("head", self._norm(2 * self.model.layers, x[-1:]))[0]

    def _attend(self, packed: Tensor, angles: list[Tensor], positions: Tensor, cache: Tensor, mask: Tensor) -> Tensor:
        model, count = self.model, len(packed)
        heads = packed.view(1, count, -1, model.width).transpose(1, 2)
        turning, value = heads.split([model.heads + model.key_heads, model.key_heads], 1)
        if angles:
            turning = torch.addcmul(turning * angles[0], turning.roll(model.width // 2, -1), angles[1])
        query, key = turning.split([model.heads, model.key_heads], 1)
        cache[0].index_copy_(2, positions, key)
        cache[1].index_copy_(2, positions, value)
        if count == 1:
            # The heads that share keys stand as the queries of one head, so that no cache is repeated.
            grouped = query.reshape(1, model.key_heads, -1, model.width)
            return functional.scaled_dot_product_attention(grouped, cache[0], cache[1], mask).reshape(1, -1)
        shared = model.key_heads != model.heads
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=shared)
        return attended.transpose(1, 2).reshape(count, -1)

    def _norm(self, number: int, x: Tensor) -> Tensor:
        gain, bias = self._weights[f"norm{number}.gain"], self._weights.get(f"norm{number}.bias")
        if bias is None:
            return functional.rms_norm(x, gain.shape, gain, EPSILON)
        return functional.layer_norm(x, gain.shape, gain, bias, EPSILON)

    def _product(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[name], self._weights.get(f"{name}.bias"))


class Graphed:
    """A prompt and a step are each a CUDA graph, which ends by choosing the token that the next step reads."""

    def __init__(self, model: Architecture, folder: Path) -> None:
        self._network = _Network(model, folder, torch.float16)
        self._token, self._position = torch.zeros((2, 1), dtype=torch.int64, device=self._network.device)
        self._graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor], Callable[[], Tensor]]] = {}

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[Chosen]:
        key = len(prompt), round_up(len(prompt) + count, 64)
        if key not in self._graphs:
            self._graphs[key] = self._capture(*key)
        tokens, prefill, step = self._graphs[key]
        tokens.copy_(torch.tensor(prompt))
        for number in range(count):
            logits = step() if number else prefill()
            yield Chosen(int(self._token.item()), partial(_on_host, logits))

    def facts(self) -> dict[str, float]:
        return {}

    def _capture(self, length: int, capacity: int) -> tuple[Tensor, Callable[[], Tensor], Callable[[], Tensor]]:
        caches, positions = self._network.new_caches(capacity), torch.arange(length, device=self._network.device)
        tokens = torch.zeros_like(positions)
        self._position.zero_()
        step = capture(partial(self._advance, self._token, self._position, caches), [])
        return tokens, capture(partial(self._advance, tokens, positions, caches), []), step

    def _advance(self, tokens: Tensor, positions: Tensor, caches: Tensor) -> Tensor:
        logits = self._network.logits(tokens, positions, caches)
        self._token.copy_(logits.argmax())
        self._position.copy_(positions[-1:] + 1)
        return logits


load = Graphed


def _on_host(logits: Tensor) -> Array:
    array: Array = logits.float().cpu().numpy()
    return array


def prepare_reference() -> None:
    """Start the device while the weights are being written."""
    if torch.cuda.is_available():
        torch.cuda.init()


@cache
def _exact(model: Architecture, folder: Path) -> _Network:
    return _Network(model, folder, torch.float32)


def reference_logits(model: Architecture, folder: Path, tokens: Sequence[int]) -> Array:
    """Return the logits that follow two or more tokens, from one pass in float32."""
    network = _exact(model, folder)
    given, positions = torch.tensor(tokens, device=network.device), torch.arange(len(tokens), device=network.device)
    return _on_host(network.logits(given, positions, network.new_caches(len(tokens))))
