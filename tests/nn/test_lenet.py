"""The example, on IDX files as mirrors and browsers leave them."""

import gzip
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support.graphs import whole

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "lenet.py"


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    """Two classes: the top or the bottom half is bright."""
    labels = np.arange(16, dtype=np.uint8) % 2
    bright = (np.arange(28)[:, None] // 14 == labels[:, None, None]) * np.uint8(200)
    images = whole(2, 16, 28, 28, dtype=np.uint8, low=0, high=50) + bright
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[0])))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(labels))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(images[1]))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(labels))
    return tmp_path


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["lenet.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_it_trains_resumes_and_exports(device, folder, monkeypatch, capsys):
    common = ["--data", folder, "--checkpoint", folder / "lenet.safetensors"]
    run(monkeypatch, *common, "--epochs", 9)
    assert "Accuracy on 16 held-out digits: 100.0%" in capsys.readouterr().out
    run(monkeypatch, *common, "--epochs", 10, "--export", folder / "lenet.onnx")
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("Epoch")] == ["10"]
    assert onnxruntime.InferenceSession(folder / "lenet.onnx").get_outputs()[0].shape == ["batch", 10]


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, monkeypatch, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-3])
    with pytest.raises(SystemExit, match=f"{name} is (damaged|cut short)"):
        run(monkeypatch, "--data", folder)
    (folder / name).unlink()
    with pytest.raises(SystemExit, match=f"has no file {name.removesuffix('.gz')}"):
        run(monkeypatch, "--data", folder)
