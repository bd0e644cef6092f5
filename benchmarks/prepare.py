"""Makes every file that the chosen runners need, in parallel processes, before anything is timed."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from benchmarks import export
from benchmarks.cases import Case
from benchmarks.process import CallFailed, Child

THREADS_PER_JOB = 4
EVERY_RUNNER_NEEDS = ("onnx", "reference")


def _fill_compile_cache(case: Case) -> None:
    from benchmarks.runners.torch_cuda import fill_compile_cache

    fill_compile_cache(case)
    case.file("compiled").parent.mkdir(parents=True, exist_ok=True)
    case.file("compiled").touch()


@dataclass(frozen=True)
class Step:
    name: str
    product: str
    make: Callable[[Case], None]


# A chain's steps run in order in one process. The slowest chains come first.
CHAINS = (
    (Step("compile", "compiled", _fill_compile_cache),),
    (
        Step("onnx", "model.onnx", export.export_onnx),
        Step("reference", "reference.npy", export.compute_reference),
        Step("float16", "float16.onnx", export.convert_to_float16),
    ),
    (Step("ncnn", "ncnn.param", export.convert_to_ncnn),),
)


def prepare(cases: Sequence[Case], steps: Collection[str], jobs: int, timeout: float) -> dict[tuple[str, str], str]:
    """Run the steps whose products are not cached. Return the reason for each (model, step) that failed."""
    threads = str(min(THREADS_PER_JOB, os.cpu_count() or 1))
    environment = {"OMP_NUM_THREADS": threads, "OMP_WAIT_POLICY": "passive", "TORCHINDUCTOR_COMPILE_THREADS": threads}
    failures = {}

    def run_chain(case: Case, chain: list[Step]) -> None:
        with closing(Child(case.cache / "logs" / f"{chain[0].name}-{case.model}.log", environment)) as child:
            start = time.perf_counter()
            for step in chain:
                try:
                    child.call(step.make, case, timeout=timeout)
                except CallFailed as error:
                    failures[case.model, step.name] = str(error)
                    print(f"{case.model}: {step.name} failed: {error}", flush=True)
                    return
        names = ", ".join(step.name for step in chain)
        print(f"{case.model}: {names} in {time.perf_counter() - start:.0f} s", flush=True)

    wanted = {*steps, *EVERY_RUNNER_NEEDS}
    with ThreadPoolExecutor(jobs) as pool:
        futures = []
        for chain in CHAINS:
            for case in cases:
                to_do = [step for step in chain if step.name in wanted and not case.file(step.product).exists()]
                if to_do:
                    futures.append(pool.submit(run_chain, case, to_do))
        for future in futures:
            future.result()
    return failures
