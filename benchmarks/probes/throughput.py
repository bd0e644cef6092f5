"""One large matmul with its operands on the device: launch, wait, and read the host's clock."""

import statistics
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array
from benchmarks.probes.support import one_node_model, require_right
from benchmarks.results import Reading
from benchmarks.runners import Runner
from benchmarks.timing import relative_error, sample

SIDE = 4096
CHECKED_ROWS = slice(None, None, 61)
TOLERANCES = {"float32": 2e-5, "float16": 2e-3}
"""Tight enough to refuse TF32, and sums in float16."""


def our_gemm(runner: Runner, seconds: float, side: int = SIDE) -> Reading:
    import vkinfer

    a, b = _operands(runner, side)
    session = vkinfer.InferenceSession(one_node_model("MatMul", a, b), precision=runner.precision)
    product = session.run(None, {"x": a})[0]
    return _reading(a, b, product, session.runner.without_transfers({"x": a}), seconds)


def cublas_gemm(runner: Runner, seconds: float, side: int = SIDE) -> Reading:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    a, b = _operands(runner, side)
    left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    product, stream = torch.empty_like(left), torch.cuda.current_stream()

    def run() -> None:
        torch.matmul(left, right, out=product)
        stream.synchronize()

    run()
    return _reading(a, b, product.cpu().numpy(), run, seconds)


def _operands(runner: Runner, side: int) -> tuple[Array, Array]:
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32).astype(runner.precision)
    return a, b


def _reading(a: Array, b: Array, product: Array, run: Callable[[], None], seconds: float) -> Reading:
    ms = statistics.median(sample(run, seconds))
    error = relative_error(product[CHECKED_ROWS], a[CHECKED_ROWS].astype(np.float64) @ b.astype(np.float64))
    require_right(error, TOLERANCES[a.dtype.name])
    return Reading({"ms": ms, "tflops": 2 * len(a) ** 3 / ms / 1e9, "error": error})
