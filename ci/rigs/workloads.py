"""The models that are compiled on stub GPUs.

Each gives its plans as the device's profile first chooses them, before the runtime passes over any kernel that spills.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.cases import TUNED_MODELS
from benchmarks.language import random_gguf
from benchmarks.language.architectures import ARCHITECTURES, WEIGHTS
from benchmarks.language.graphs import Variant, write_model
from ci.rigs import networks
from vkinfer import LanguageModel
from vkinfer.compiler import Plan, compile_graph
from vkinfer.core.arguments import PRECISIONS, Precision
from vkinfer.generation.driver import Driver
from vkinfer.generation.exported import ExportedDecoder
from vkinfer.generation.step import DecoderStep
from vkinfer.gpu import Device
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.interpreting.interpreter import interpret, tensors_in
from vkinfer.onnx.loading.loader import load
from vkinfer.runtime import Engine
from vkinfer.runtime.execute import segment

Workload = Callable[[Device], list[Plan]]
_OTHER_NETWORKS = ("recurrent", "wide_heads", "group_norms", "upsampling", "grid_attention", "activations", "warps")
_BATCHES = (1, 32)
_PROMPTS = (128, 512)
_STEPS = 4


def _network(name: str, precision: Precision, batch: int, quantized: bool, device: Device) -> list[Plan]:
    network = networks.Network(quantized=quantized)
    graph = load(network.model(getattr(networks, name)(network, batch)))
    target = Target(device.traits, half=precision == "float16")
    return [compile_graph(list(tensors_in(interpret(graph, network.given))), target)]


def _decoder(name: str, variant: Variant, device: Device) -> list[Plan]:
    """Generate a few tokens, since only the runtime makes plans that append to a KV cache of any length."""
    model = replace(ARCHITECTURES[name], layers=2)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, WEIGHTS).open("wb") as zeros:
            zeros.truncate(max(place.offset + place.nbytes for place in model.stored().values()))
        write_model(model, Path(folder))
        decoder = Driver(ExportedDecoder(DecoderStep(load(Path(folder, f"{variant}.onnx"))), Engine(device, "float16")))
        with mock.patch.object(segment, "prepare_pipelines") as prepare:
            for length in _PROMPTS:
                list(decoder.continuation([0] * length, _STEPS))
        decoder.close()
    return [call.args[1] for call in prepare.call_args_list]


def _checkpoint(shape: str, quantization: str, device: Device) -> list[Plan]:
    """Generate from a GGUF file over the paged KV cache, for one request and for several."""
    model = random_gguf.SHAPES[shape]._replace(layers=2, vocabulary=4096)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(segment, "prepare_pipelines") as prepare:
        random_gguf.write(file := Path(folder, "model.gguf"), model, quantization)
        with LanguageModel(file, device=device.info.index, precision="float16") as opened:
            for requests, length in zip((_STEPS, 1), _PROMPTS, strict=True):
                for continuation in [opened._driver.continuation([n] * length, _STEPS) for n in range(requests)]:
                    list(continuation)
    return [call.args[1] for call in prepare.call_args_list]


def _all() -> Iterator[tuple[str, Workload]]:
    for batch in _BATCHES:
        for name in (*TUNED_MODELS, *_OTHER_NETWORKS):
            for precision in PRECISIONS:
                yield f"{name}:{precision}:{batch}", partial(_network, name, precision, batch, False)
        for name in ("bert", "resnet50"):
            yield f"{name}:int8:{batch}", partial(_network, name, "float32", batch, True)
    for name in ("gpt2", "llama-1b"):
        yield f"{name}:float16:1", partial(_decoder, name, "float16")
        yield f"{name}:int4:1", partial(_decoder, name, "int4")
    yield "llama-1b:Q4_0:1", partial(_checkpoint, "1B", "Q4_0")
    yield "llama-8b:Q4_K_M:1", partial(_checkpoint, "8B", "Q4_K_M")


WORKLOADS = dict(_all())
"""By `model:precision:batch`."""
