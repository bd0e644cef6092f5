"""onnxruntime's WebGPU provider, driven as onnxruntime-genai does: past and present share a buffer on the device."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.cases import Array
from benchmarks.language.architectures import Architecture
from benchmarks.language.graphs import cache_names
from benchmarks.language.runners import Chosen
from benchmarks.runners.webgpu import check, open_session
from vkinfer.core.shapes import round_up

__all__ = ["check", "load"]


class WebGpu:
    def __init__(self, model: Architecture, folder: Path, *, capture: bool) -> None:
        self._model, self._capture = model, capture
        self._session = open_session(folder / ("captured.onnx" if capture else "float16.onnx"), capture=capture)
        self._inputs = [declared.name for declared in self._session.get_inputs()]
        self._logits = self._allocate([1, 1, model.vocabulary], np.float32)
        # A binding can only read all of its outputs back.
        self._reader = self._session.io_binding()
        self._reader.bind_ortvalue_output("logits", self._logits)
        self._caches: dict[int, list[Any]] = {}
        self._bindings: dict[tuple[int, int], tuple[Any, Any, dict[str, Any]]] = {}

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[Chosen]:
        tokens, capacity = list(prompt), round_up(len(prompt) + count, 64)
        for total in range(len(prompt), len(prompt) + count):
            logits = self._run(tokens, total, capacity)
            tokens = [int(logits.argmax())]
            yield Chosen(tokens[0], logits.copy)

    def facts(self) -> dict[str, float]:
        return {}

    def _run(self, tokens: list[int], total: int, capacity: int) -> Array:
        mask = np.arange(capacity if self._capture else total) < total
        feeds = {"input_ids": tokens, "position_ids": range(total - len(tokens), total), "attention_mask": mask}
        binding, options, buffers = self._binding(len(tokens), capacity)
        for name in feeds.keys() & self._inputs:
            array = np.array([feeds[name]], np.int64)
            if not self._capture:
                binding.bind_cpu_input(name, array)
                continue
            if name not in buffers:
                buffers[name] = self._allocate(list(array.shape), np.int64)
                binding.bind_ortvalue_input(name, buffers[name])
            buffers[name].update_inplace(array)
        self._session.run_with_iobinding(binding, options)
        logits: Array = self._reader.copy_outputs_to_cpu()[0]
        return logits

    def _binding(self, tokens: int, capacity: int) -> tuple[Any, Any, dict[str, Any]]:
        names, model = cache_names(self._model), self._model
        if capacity not in self._caches:
            shape = [1, model.key_heads, capacity, model.width]
            self._caches[capacity] = [self._allocate(shape, np.float16) for _ in names]
        if (tokens, capacity) not in self._bindings:
            binding, options = self._session.io_binding(), onnxruntime.RunOptions()
            binding.bind_ortvalue_output("logits", self._logits)
            for (past, present), cache in zip(names.items(), self._caches[capacity], strict=True):
                binding.bind_ortvalue_input(past, cache)
                binding.bind_ortvalue_output(present, cache)
            options.add_run_config_entry("gpu_graph_id", str(capacity if tokens == 1 else -1))
            self._bindings[tokens, capacity] = binding, options, {}
        return self._bindings[tokens, capacity]

    def _allocate(self, shape: list[int], dtype: type) -> Any:
        return self._session.create_ortvalue_from_shape_and_type(shape, dtype, "webgpu")


load = WebGpu
