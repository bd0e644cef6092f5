"""Quantised text, speech, OCR and voice detection models match onnxruntime at two input sizes each."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import vkinfer
from tests.models.compare import assert_close, reference_session
from tests.models.downloads import fetch
from tests.models.sentences import CAT, KITTEN, RATES, pool, tokenize

pytestmark = pytest.mark.device


def sessions(name):
    return vkinfer.InferenceSession(fetch(name)), reference_session(fetch(name))


def printed(texts, height, width):
    """A batch of black-on-white lines, scaled to [-1, 1] as PP-OCR takes them."""
    lines = []
    for text in texts:
        image = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(image).text((6, height // 2), text, "black", ImageFont.load_default(28), anchor="lm")
        lines.append(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return np.stack(lines)


def vowel(rate, samples, pitch):
    """Harmonics of a gliding pitch under the formants of "ah", which a voice detector takes for speech."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * pitch * (time + 0.4 * time**2)
    harmonics = np.arange(1, 3500 // pitch)[:, None]
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in (700, 1200, 2600))
    wave = (gains * np.sin(harmonics * phase)).sum(axis=0)
    return (0.3 * wave / np.abs(wave).max()).astype(np.float32)


def test_quantised_minilm_gives_the_same_embeddings():
    # One rounding flip in a dynamically quantised model grows layer by layer, so only directions can be compared.
    session, reference = sessions("minilm_int8.onnx")
    for sentences in ([CAT], [CAT, KITTEN, RATES]):
        feeds = tokenize(sentences)
        ours, theirs = (pool(each.run(None, feeds)[0], feeds) for each in (session, reference))
        assert (ours * theirs).sum(axis=1).min() > 0.99


def test_piper_speaks_the_same_waveform():
    session, reference = sessions("piper.onnx")
    ids = json.loads(fetch("piper.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    for phonemes in ("noʊ", "həloʊ wɜld"):
        tokens = [ids[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
        feeds = {
            "input": np.int64([tokens]),
            "input_lengths": np.int64([len(tokens)]),
            "scales": np.float32([0, 1, 0]),  # no noise in the sound or in the durations
        }
        # The vocoder magnifies rounding: onnxruntime with and without its optimiser differs by 1.6e-4 here.
        assert_close(session.run(None, feeds), reference.run(None, feeds), tolerance=1e-3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ocr_detect.onnx", [(["Exit"], 64, 96), (["Platform 9"], 96, 160)]),
        ("ocr_classify.onnx", [(["Platform 9"], 48, 192), (["Exit", "Way in"], 48, 96)]),
        ("ocr_recognise.onnx", [(["Platform 9"], 48, 160), (["Exit", "Way in"], 48, 104)]),
    ],
    ids=["detect", "classify", "recognise"],
)
def test_pp_ocr(name, sizes):
    session, reference = sessions(name)
    for texts, height, width in sizes:
        feeds = {"x": printed(texts, height, width)}
        assert_close(session.run(None, feeds), reference.run(None, feeds))


def test_silero_vad_follows_a_stream_with_its_own_state():
    both = sessions("silero_vad.onnx")
    chunks = 6
    # The two rates take different branches of the model. Each chunk starts with the end of the one before.
    for rate, step, context, pitches in [(16000, 512, 64, [120]), (8000, 256, 32, [120, 210])]:
        audio = np.stack([vowel(rate, context + chunks * step, pitch) for pitch in pitches])
        histories = []
        for session in both:
            state, probabilities = np.zeros((2, len(pitches), 128), np.float32), []
            for start in range(0, chunks * step, step):
                feeds = {"input": audio[:, start : start + context + step], "state": state, "sr": np.array(rate, "i8")}
                probability, state = session.run(None, feeds)
                probabilities.append(probability)
            histories.append([np.stack(probabilities), state])
        assert_close(*histories)
