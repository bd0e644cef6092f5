"""Trained image classifiers give the right class, and onnxruntime's logits."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import vkinfer
from tests.models.compare import PRECISIONS, TOLERANCE, assert_close, reference_session
from tests.models.downloads import fetch
from tests.models.networks import resnet18

pytestmark = pytest.mark.device

BIRDS = {"bald_eagle.jpeg": 22, "pelican.jpeg": 144}
IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = np.float32([0.229, 0.224, 0.225])


def photo(path):
    with Image.open(path) as image:
        pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224)), np.float32) / 255
    return ((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1)[None]


def assert_classifies(model, precision, examples):
    session, reference = vkinfer.InferenceSession(model, precision=precision), reference_session(model)
    for images, classes in examples:
        feeds = {session.get_inputs()[0].name: images}
        outputs = session.run(None, feeds)
        assert outputs[0].argmax(axis=1).tolist() == classes
        assert_close(outputs, reference.run(None, feeds), TOLERANCE[precision])


def birds(shared):
    return [(photo(shared / "data" / name), [label]) for name, label in BIRDS.items()]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_mnist_reads_the_digits(shared, precision):
    examples = []
    for digit in (0, 3, 5, 7):
        with Image.open(shared / "data" / f"{digit}.jpg") as image:
            pixels = np.asarray(image.convert("L").resize((28, 28)), np.float32) / 255
        examples.append((pixels[None, None], [digit]))
    assert_classifies(shared / "data" / "opt-mnist.onnx", precision, examples)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_resnet18_names_the_birds_alone_and_in_a_batch(shared, precision):
    alone = birds(shared)
    together = (np.concatenate([image for image, _ in alone]), list(BIRDS.values()))
    assert_classifies(resnet18(load_file(fetch("resnet18.safetensors"))), precision, [*alone, together])


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_resnet18_as_pytorch_exports_it(shared, tmp_path, dynamo):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    if dynamo:
        pytest.importorskip("onnxscript")
    module = timm.create_model("resnet18", pretrained=False).eval()
    weights = load_file(fetch("resnet18.safetensors"))
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), str(tmp_path / "resnet18.onnx"), dynamo=dynamo)
    assert_classifies(tmp_path / "resnet18.onnx", "float32", birds(shared))
