"""piper-tts, RapidOCR and silero-vad, unmodified, give on vkinfer what they give on onnxruntime."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.models.downloads import SILERO, fetch, unpacked

pytestmark = pytest.mark.device
RATE = 16000


@pytest.fixture
def run(tmp_path):
    def run(runtime, client, *arguments):
        path = tmp_path / f"{runtime}-{client}.npz"
        command = [sys.executable, "-m", "tests.dropin.clients", runtime, client, path, *arguments]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        with np.load(path) as file:
            result = dict(file)
        assert ("VulkanExecutionProvider" in result["providers"]) == (runtime == "vkinfer")
        return result

    return run


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}, from the extras clients and torch")


def speak(run, runtime):
    return run(runtime, "speak", fetch("piper.onnx"), fetch("piper.json"), "The train is late.")


@needs("piper")
def test_piper_speaks_a_sentence(run):
    ours, theirs = speak(run, "vkinfer"), speak(run, "onnxruntime")
    assert 0.7 < len(ours["audio"]) / ours["rate"] < 2.5
    # Piper scales the peak to one. Its vocoder magnifies rounding.
    np.testing.assert_allclose(ours["audio"], theirs["audio"], atol=2e-3)


@needs("rapidocr")
def test_rapidocr_reads_an_image(run, tmp_path):
    lines = ["Platform 9", "Way out"]
    image = Image.new("RGB", (256, 160), "white")
    ImageDraw.Draw(image).multiline_text((20, 25), "\n".join(lines), "black", ImageFont.load_default(36), spacing=30)
    image.save(tmp_path / "sign.png")
    ours, theirs = (run(runtime, "read", tmp_path / "sign.png") for runtime in ("vkinfer", "onnxruntime"))
    assert ours["texts"].tolist() == theirs["texts"].tolist() == lines
    np.testing.assert_array_equal(ours["boxes"], theirs["boxes"])
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-4)


@needs("piper", "torch")
def test_silero_vad_finds_pipers_sentence(run, tmp_path):
    speech = speak(run, "onnxruntime")
    times = np.arange(len(speech["audio"])) / speech["rate"]
    sentence = np.interp(np.arange(0, times[-1], 1 / RATE), times, speech["audio"])
    np.save(tmp_path / "audio.npy", np.pad(sentence, RATE).astype(np.float32))
    arguments = "listen", unpacked(SILERO), tmp_path / "audio.npy"
    ours, theirs = (run(runtime, *arguments) for runtime in ("vkinfer", "onnxruntime"))
    np.testing.assert_allclose(ours["spans"], [[RATE, RATE + len(sentence)]], atol=0.3 * RATE)
    for name in ("spans", "spans_at_once"):
        np.testing.assert_array_equal(ours[name], theirs[name])
    np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-4)
