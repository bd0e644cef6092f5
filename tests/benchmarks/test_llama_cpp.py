"""The comparison with llama.cpp, apart from running it."""

import numpy as np
import pytest

from benchmarks.language import llama_cpp, random_gguf, scheduling
from vkinfer.generation.loading import open_folder


@pytest.mark.parametrize("quantization", random_gguf.QUANTIZATIONS)
def test_random_weights_keep_the_variance_of_what_they_multiply(tmp_path, quantization):
    random_gguf.write(tmp_path / "toy.gguf", random_gguf.SHAPES["toy"], quantization)
    matrices = [tensor for tensor in open_folder(tmp_path / "toy.gguf").tensors.values() if len(tensor.shape) == 2]
    assert {tensor.kind for tensor in matrices} == {quantization.removesuffix("_M"), "Q6_K"}
    for tensor in matrices:
        assert np.square(tensor.float32()).sum(1).mean() == pytest.approx(1, rel=0.1), tensor.name


def test_only_the_largest_buffers_on_the_device_count():
    lines = ["Vulkan0 model", "CPU_Mapped model", "Vulkan0 KV", "Vulkan0 KV", "Vulkan0 compute", "Vulkan_Host compute"]
    log = "\n".join(f"{line} buffer size =  {1 << n}.00 MiB" for n, line in enumerate(lines))
    assert llama_cpp.logged_megabytes(log) == pytest.approx((1 + 8 + 16) * 1.048576)


def test_rates_must_be_higher_and_memory_no_higher():
    names = [*scheduling.rate_names([512], [128], 32), scheduling.MEMORY]
    rows = llama_cpp.rows("toy", dict.fromkeys(names, 1.9), dict.fromkeys(names, 1.0))
    assert [row.endswith("| met |") for row in rows] == [False, True, False, False]
