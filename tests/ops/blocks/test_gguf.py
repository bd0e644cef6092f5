"""GGUF blocks are decoded without the onnx package. The tests of DequantizePacked check the values of every format."""

import subprocess
import sys

import numpy as np
import pytest

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, UINT8
from vkinfer.ops.blocks.gguf import BLOCK_FORMATS


def test_a_q8_0_block_is_a_scale_and_signed_bytes():
    quantized = np.arange(-16, 16, dtype=np.int8)
    block = np.concatenate([np.float16([0.5]).view(np.uint8), quantized.view(np.uint8)])
    weights = BLOCK_FORMATS["q8_0"].dequantize(ops.constant(block[None]))
    np.testing.assert_array_equal(weights.numpy(), [quantized * 0.5])


def test_the_caller_supplies_the_codebook():
    layout = BLOCK_FORMATS["iq3_s"]
    block = np.zeros((1, layout.size), UINT8)
    block[0, :2] = np.float16([2]).view(np.uint8)
    codebook = ops.constant(np.arange(512 * 4).reshape(512, 4), FLOAT32)
    np.testing.assert_array_equal(layout.dequantize(ops.constant(block), codebook).numpy(), [[0, 2, 4, 6] * 64])
    with pytest.raises(ValueError, match="needs the codebook iq3s_grid"):
        layout.dequantize(ops.constant(block))


def test_the_formats_can_be_imported_without_onnx():
    script = "import sys; sys.modules['onnx'] = None; import vkinfer.ops.blocks.gguf"
    subprocess.run([sys.executable, "-c", script], check=True)
