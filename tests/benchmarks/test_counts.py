"""The counts of a benchmark model's plan, from an export that does no arithmetic."""

import onnx
import pytest

from benchmarks.cases import Case
from benchmarks.counts import HOPPER, counts_of, plan_of
from vkinfer.kernels.base.task import Target


@pytest.mark.slow
def test_esrgan_takes_one_launch_for_each_convolution(tmp_path):
    pytest.importorskip("torch")
    case, target = Case("esrgan", 1, tmp_path, "torchscript"), Target(HOPPER, half=True)
    counts = counts_of(plan_of(case, target), target)
    convolutions = sum(node.op_type == "Conv" for node in onnx.load(case.file("uncalibrated.onnx")).graph.node)
    assert convolutions == 96
    assert counts.launches == convolutions + 2  # Two change the layout.
    assert counts.live_bytes == 2 * 1024**2 * 64 * 2  # The input and the output of the largest convolution.
