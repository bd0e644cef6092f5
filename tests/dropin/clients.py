"""Runs a program written for onnxruntime: python -m tests.dropin.clients RUNTIME CLIENT RESULT [ARGUMENT ...]"""

import importlib
import sys
from pathlib import Path

import numpy as np

from vkinfer.gpu.debug import take_messages


def speak(model, config, text):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(model, config, use_cuda=True)
    (chunk,) = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {"audio": chunk.audio_float_array, "rate": chunk.sample_rate, "providers": voice.session.get_providers()}


def read(image):
    import rapidocr

    # Named, so that RapidOCR has no reason to download any.
    models = Path(rapidocr.__file__).parent / "models"
    parameters = {f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*"))) for part in ("Det", "Cls", "Rec")}
    reader = rapidocr.RapidOCR(params={**parameters, "Det.limit_side_len": 160})
    result = reader(image)
    providers = reader.text_rec.session.session.get_providers()
    return {"texts": result.txts, "boxes": result.boxes, "scores": result.scores, "providers": providers}


def listen(package, audio):
    sys.path.append(package)
    import silero_vad
    import torch

    samples = torch.from_numpy(np.load(audio))
    model = silero_vad.load_silero_vad(onnx=True)
    spans = silero_vad.get_speech_timestamps(samples, model)
    at_once = silero_vad.get_speech_timestamps_sequence(samples, silero_vad.load_silero_vad(sequence=True))
    return {
        "spans": [[span["start"], span["end"]] for span in spans],
        "spans_at_once": [[span["start"], span["end"]] for span in at_once],
        "probabilities": model.audio_forward(samples, 16000).numpy(),
        "providers": model.session.get_providers(),
    }


if __name__ == "__main__":
    runtime, client, result, *arguments = sys.argv[1:]
    sys.modules["onnxruntime"] = importlib.import_module(runtime)
    np.savez(result, **globals()[client](*arguments))
    sys.exit("\n".join(take_messages()) or None)
