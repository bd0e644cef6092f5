"""The cases other than whole models in a warm loop. Each is measured in a new process."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.export import export_minilm
from benchmarks.prepare import Product, products
from benchmarks.probes import elementwise, forest, int8, latency, loading, memory, throughput, training
from benchmarks.process import Child
from benchmarks.results import Reading
from benchmarks.runners import RUNNERS

KINDS = ("gemm", "one-op", "chain", "train", "int8", "forest", "first-result", "new-length", "load", "memory")
CACHE_VARIABLES = ("VKINFER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")


@dataclass(frozen=True)
class Probe:
    kind: str
    runner: str
    """The runner whose library and environment it uses."""
    function: Callable[[], Reading]
    needs: tuple[Product, ...] = ()
    model: str = ""
    caches: tuple[str, ...] = ()
    """If given, vkinfer's and the driver's caches start empty, and a process runs for each of these names in turn."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.kind, self.runner, self.model)))

    def read(self, log: Path, timeout: float) -> Reading:
        environment = dict(RUNNERS[self.runner].environment)
        if not self.caches:
            with closing(Child(log, environment)) as child:
                return child.call(self.function, timeout=timeout)
        values: dict[str, float] = {}
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            closing(Child(log, environment | dict.fromkeys(CACHE_VARIABLES, folder))) as child,
        ):
            for state in self.caches:
                reading = child.call(self.function, timeout=timeout)
                values |= {f"{state}_{key}": value for key, value in reading.values.items()}
                child.finish()
        return replace(reading, values=values)


def list_probes(cache: Path, exporter: str, models: Collection[str], seconds: float) -> Iterator[Probe]:
    for runner in ("vkinfer-f16", "vkinfer-f32", "torch-compile-f16", "torch-graph-f32"):
        gemm = throughput.our_gemm if RUNNERS[runner].family == "vkinfer" else throughput.cublas_gemm
        yield Probe("gemm", runner, partial(gemm, RUNNERS[runner], seconds))
    yield Probe("one-op", "vkinfer-f32", partial(latency.one_op, seconds))
    yield Probe("load", "vkinfer-f32", loading.long_graphs)
    yield Probe("chain", "vkinfer-f32", partial(elementwise.chain, seconds))
    yield Probe("chain", "torch-graph-f32", partial(elementwise.cuda_copy, seconds))
    yield Probe("train", "vkinfer-f32", partial(training.our_step, seconds))
    yield Probe("train", "torch-graph-f32", partial(training.torch_steps, seconds))
    yield Probe("int8", "vkinfer-f32", partial(int8.against_float, seconds))
    yield Probe("forest", "vkinfer-f32", partial(forest.against_onnxruntime, seconds))

    resnet = Case("resnet50", 1, cache, exporter)
    for runner, model in product(("vkinfer-f32", "webgpu-f32"), ["", *({"sd-unet"} & set(models))]):
        case = replace(resnet, model=model or resnet.model)
        function = partial(latency.first_result, RUNNERS[runner], case)
        yield Probe("first-result", runner, function, tuple(products(case)), model, ("cold", "warm"))

    published, exported = latency.published_minilm(), cache / "minilm.onnx"
    needs = () if published else (Product(exported, partial(export_minilm, exported), "export-minilm"),)
    subject = "the published file" if published else "its architecture with seeded weights"
    for runner in ("vkinfer-f32", "vkinfer-f16"):
        function = partial(latency.new_lengths, RUNNERS[runner], published or exported, subject)
        yield Probe("new-length", runner, function, needs, caches=("cold",))

    for case in [resnet, *([replace(resnet, model="bert")] if "bert" in models else [])]:
        function = partial(memory.footprint, RUNNERS["vkinfer-f32"], case)
        yield Probe("memory", "vkinfer-f32", function, tuple(products(case)), case.model)
