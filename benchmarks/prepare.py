"""Makes the files that runners and probes need, in parallel processes."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import export
from benchmarks.cases import Case
from benchmarks.process import CallFailed, Child

THREADS_PER_JOB = 4
STEPS = {
    "onnx": ("model.onnx", export.export_onnx),
    "reference": ("reference.npy", export.compute_reference),
    "float16": ("float16.onnx", export.convert_to_float16),
    "ncnn": ("ncnn.param", export.convert_to_ncnn),
}


@dataclass(frozen=True)
class Product:
    """A file, and how to make it. The products of one `chain` are made in order, by one process."""

    file: Path
    make: Callable[[], None]
    chain: str


def products(case: Case, steps: Iterable[str] = ()) -> list[Product]:
    """The model, its reference, and the products of `steps`. A model's batch sizes share a process and its imports."""
    made = []
    for step in ("onnx", "reference", *steps):
        name, make = STEPS[step]
        made.append(
            Product(case.file(name), partial(make, case), f"{'pnnx' if step == 'ncnn' else 'export'}-{case.model}")
        )
    return made


class Files:
    """Starts making every product that is not cached. A process holds one of `slots` while it works."""

    def __init__(self, wanted: Iterable[Product], logs: Path, slots: threading.Semaphore, timeout: float) -> None:
        missing = {product.file: product for product in wanted if not product.file.exists()}
        self._failures: Mapping[Path, Future[str]] = {file: Future() for file in missing}
        self._logs = logs
        self._slots = slots
        self._timeout = timeout
        chains: dict[str, list[Product]] = {}
        for product in missing.values():
            chains.setdefault(product.chain, []).append(product)
        self._threads = [threading.Thread(target=self._make, args=chain) for chain in chains.items()]
        for thread in self._threads:
            thread.start()

    def wait_for(self, needed: Iterable[Product]) -> str:
        """Wait for products, and return why the first that failed did so, or nothing."""
        failures = (self._failures[product.file].result() for product in needed if product.file in self._failures)
        return next(filter(None, failures), "")

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _make(self, name: str, chain: Sequence[Product]) -> None:
        threads = str(min(THREADS_PER_JOB, os.cpu_count() or 1))
        environment = {"OMP_NUM_THREADS": threads, "OMP_WAIT_POLICY": "passive"}
        try:
            with self._slots, closing(Child(self._logs / f"{name}.log", environment)) as child:
                start = time.perf_counter()
                for product in chain:
                    failure = ""
                    try:
                        child.call(product.make, timeout=self._timeout)
                    except CallFailed as error:
                        failure = f"making {product.file.name}: {error}"
                        print(f"{name}: {failure}", flush=True)
                    self._failures[product.file].set_result(failure)
                print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
        finally:
            for product in chain:
                if not self._failures[product.file].done():
                    self._failures[product.file].set_result(f"{product.file.name} was not made")
