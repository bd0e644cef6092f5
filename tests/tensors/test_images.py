import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vkinfer
from tests.gpu.support import private_device
from vkinfer.core.traits import Traits
from vkinfer.tensors import execution

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "pyramid.py")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_images_upload_at_their_own_size_and_are_normalised_on_the_device(device, dtype):
    top = np.iinfo(dtype).max
    image = np.random.default_rng(0).integers(0, top, (33, 47, 3), dtype, endpoint=True)
    before = vkinfer.memory().uploaded_bytes
    t = vkinfer.tensor(image)
    result = ((t.astype(np.float32) / top - 0.45) / 0.25).transpose(2, 0, 1)[None]
    np.testing.assert_allclose(result.numpy(), (image.transpose(2, 0, 1)[None] / top - 0.45) / 0.25, atol=2e-6)
    assert vkinfer.memory().uploaded_bytes - before == image.nbytes


def halved(image):
    """By another route than the example's: one 5 x 5 kernel, on clamped coordinates."""
    taps, total = [1, 4, 6, 4, 1], 128
    rows, columns = (np.arange(0, size, 2) for size in image.shape)
    for i, j in np.ndindex(5, 5):
        window = image.take(rows + i - 2, 0, mode="clip").take(columns + j - 2, 1, mode="clip")
        total = total + taps[i] * taps[j] * window.astype(np.int64)
    return (total // 256).astype(image.dtype)


@pytest.mark.parametrize("limits", ["native", "minimal"])
def test_the_pyramid_is_exact(device, monkeypatch, limits):
    if limits == "minimal":
        limited = private_device(device, map_storage=False)
        limited.traits = Traits(compute_units=1)  # Plans are made for these, and recordings are checked against them.
        monkeypatch.setattr(execution, "_devices", {})
        monkeypatch.setattr(execution, "open_device", lambda _: limited)
    example = runpy.run_path(EXAMPLE)
    image = example["made_up_image"]()
    assert (image.shape, image.dtype, image.max()) == ((1536, 2560), np.uint16, 65535)
    levels = vkinfer.jit(example["pyramid"])(vkinfer.tensor(image))
    assert len(levels) == 6
    for level in levels:
        image = halved(image)
        np.testing.assert_array_equal(level.numpy(), image, strict=True)


def test_the_example_reads_a_16_bit_file(device, tmp_path, monkeypatch, capsys):
    Image.fromarray(np.full((64, 128), 65535 // 5, np.uint16)).save(tmp_path / "grey.png")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "grey.png")])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "[1, 2]: mean brightness 0.2000, exact"
