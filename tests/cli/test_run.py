"""`vkinfer run`: files become feeds, outputs become a summary, and bad input is named."""

import argparse
import io
import pickle
import sys
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

from vkinfer.cli import run
from vkinfer.cli.feeds import read_feeds
from vkinfer.core.errors import InputError
from vkinfer.onnx.ir.declarations import DeclaredType, NodeArg

A, B = np.float32([1, 2, 3]), np.float32([10, 30, 20])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    Image.new("RGB", (8, 6), (255, 102, 0)).save("orange.png")


def declare(name="x", shape=(3,), element="float"):
    """As a session describes it. A shape of None is one that the model leaves out."""
    return NodeArg.describe(name, DeclaredType(f"tensor({element})", shape=shape))


def picture(path, shape, normalize=None, element="float"):
    return read_feeds([path], [declare("x", shape, element)], normalize)["x"]


def command(*arguments):
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    return run.run(parser.parse_args([str(argument) for argument in arguments]))


def write_model(signature, body):
    text = f'<ir_version: 8, opset_import: ["": 17]> graph {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize(
    "arguments",
    [
        ["a.npy", "b.npy"],
        ["y=b.npy", "x=a.npy"],
        ["b.npy", "x=a.npy"],
        ["named.npz"],
        ["ordered.npz"],
        ["y=named.npz", "a.npy"],
        ["x=single.npz", "lr=3.npy"],
    ],
    ids=" ".join,
)
def test_arrays_reach_their_inputs(arguments):
    np.savez("named.npz", y=B, x=A)
    np.savez_compressed("ordered.npz", A, B)
    np.savez("single.npz", anything=A)
    np.save("lr=3.npy", B)
    np.testing.assert_equal(read_feeds(arguments, [declare("x"), declare("y")]), {"x": A, "y": B})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.npy"], 'no file is given for input "y"; the model takes "x" tensor'),
        (["a.npy", "a.npy", "a.npy"], "too many inputs: 3 given"),
        (["z=a.npy"], 'no input "z"; the model takes "x"'),
        (["x=a.npy", "x=b.npy"], '"x" is given more than once'),
        (["x=absent.npy"], "cannot read absent.npy: No such file"),
        (["."], "cannot read ."),
        (["other.npz"], 'no input "p"'),
        (["x=other.npz"], 'has no array "x"; it holds p, q'),
        (["none.npz"], "holds no arrays"),
        (["objects.npy"], "pickled objects"),
        (["objects.npz"], "pickled objects"),
        (["pickle.npy"], "not in NumPy's format"),
        (["empty.npy"], "not in NumPy's format"),
        (["short.npy"], "cannot read short.npy"),
        (["short.npz"], "cannot read short.npz"),
        (["notes.zip"], "something other than arrays"),
        (["notes.txt", "b.npy"], "neither a .npy or .npz file nor an image"),
    ],
)
def test_bad_inputs_are_named(tmp_path, arguments, message):
    np.savez("other.npz", p=A, q=B)
    np.savez("none.npz")
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(A))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "short.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-4])
    (tmp_path / "short.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:-40])
    (tmp_path / "notes.txt").write_text("hello")
    with zipfile.ZipFile("notes.zip", "w") as archive:
        archive.write("notes.txt")
    with pytest.raises(InputError, match=message):
        read_feeds(arguments, [declare("x"), declare("y")])


@pytest.mark.parametrize(
    ("declared", "shape", "channel_axis"),
    [
        ([1, 3, 5, 7], (1, 3, 5, 7), 1),
        (["n", 5, 7, 3], (1, 5, 7, 3), 3),
        (["n", 3, "h", None], (1, 3, 6, 8), 1),
        ([-1, "h", "w", 3], (1, 6, 8, 3), 3),
        (["n", "c", 5, 7], (1, 3, 5, 7), 1),
        ([3, 5, 7], (3, 5, 7), 0),
        ([5, 7, 3], (5, 7, 3), 2),
        (None, (1, 3, 6, 8), 1),
    ],
)
def test_an_image_takes_the_layout_and_size_of_the_input(declared, shape, channel_axis):
    array = picture("orange.png", declared)
    assert (array.shape, array.dtype) == (shape, np.float32)
    assert np.allclose(np.moveaxis(array, channel_axis, -1), [1, 0.4, 0])


@pytest.mark.parametrize("shape", [(1, 1, 5, 7), (1, 5, 7, 1), (1, 5, 7), (5, 7)])
def test_a_grey_input_gets_luminance(shape):
    np.testing.assert_allclose(picture("orange.png", shape), np.full(shape, 0.299 + 0.587 * 0.4), atol=1 / 255)


@pytest.mark.parametrize(
    ("normalize", "element", "dtype", "expected"),
    [
        ("none", "double", np.float64, [255, 102, 0]),
        ("unit", "float16", np.float16, [1, 0.4, 0]),
        ("imagenet", "float", np.float32, [2.249, -0.25, -1.804]),
        (None, "uint8", np.uint8, [255, 102, 0]),
    ],
)
def test_normalization(normalize, element, dtype, expected):
    array = picture("orange.png", [1, 3, 1, 1], normalize, element)
    assert array.dtype == dtype
    np.testing.assert_allclose(array.ravel(), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("1", 1, "png", [1, 1, 1]),
        ("L", 51, "png", [0.2] * 3),
        ("P", (255, 102, 0), "gif", [1, 0.4, 0]),
        ("LA", (0, 0), "png", [1, 1, 1]),
        ("RGBA", (255, 0, 0, 153), "png", [1, 0.4, 0.4]),
        ("CMYK", (0, 153, 255, 0), "jpg", [1, 0.4, 0]),
        ("LAB", (255, 128, 128), "tiff", [1, 1, 1]),
        ("I;16", 13107, "png", [0.2] * 3),
        ("I;16B", 13107, "tiff", [0.2] * 3),
        ("F", 0.2, "tiff", [0.2] * 3),
    ],
)
def test_every_kind_of_image_becomes_rgb(mode, colour, suffix, expected):
    Image.new(mode, (8, 8), colour).save(f"image.{suffix}")
    np.testing.assert_allclose(picture(f"image.{suffix}", [1, 3, 2, 2])[0, :, 0, 0], expected, atol=0.01)


def test_a_four_channel_input_keeps_alpha():
    Image.new("RGBA", (2, 2), (255, 0, 0, 153)).save("glass.png")
    np.testing.assert_allclose(picture("glass.png", [1, 4, 2, 2])[0, :, 0, 0], [1, 0, 0, 0.6])


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(np.uint8([[1, 2, 3], [4, 5, 6]])).save("turned.png", exif=exif)
    assert picture("turned.png", ["h", "w"], "none").tolist() == [[4, 1], [5, 2], [6, 3]]


@pytest.mark.parametrize(
    ("shape", "normalize", "element", "message"),
    [
        ([10], None, "float", "not that of an image"),
        ([1, 8, 8, 8], None, "float", "not that of an image"),
        ([4, 3, 8, 8], None, "float", "takes 4 images at once"),
        ([1, 128], None, "int64", "an image cannot fill"),
        ([1, 1, 8, 8], "imagenet", "float", "needs 3 channels"),
        ([1, 3, 8, 8], "unit", "uint8", "takes bytes"),
    ],
)
def test_an_input_that_cannot_take_the_image_is_named(shape, normalize, element, message):
    with pytest.raises(InputError, match=f'input "x": .*{message}'):
        picture("orange.png", shape, normalize, element)


def test_damaged_and_unscaled_images_are_refused(tmp_path):
    data = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)).save(data, "png")
    (tmp_path / "cut.png").write_bytes(data.getvalue()[:2000])
    with pytest.raises(InputError, match="cannot decode the image cut.png"):
        picture("cut.png", None)
    Image.new("F", (2, 2), 300.0).save("depth.tiff")
    with pytest.raises(InputError, match="not within 0 to 1"):
        picture("depth.tiff", None)


def test_only_images_need_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    np.testing.assert_equal(read_feeds(["a.npy"], [declare()]), {"x": A})
    with pytest.raises(InputError, match="pip install pillow"):
        picture("orange.png", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_labels_keep_their_indices(tmp_path, encoding, newline):
    (tmp_path / "labels.txt").write_bytes(newline.join(["café ", "", "tea", "  ", ""]).encode(encoding))
    assert run.read_labels(tmp_path / "labels.txt") == ["café", "", "tea"]


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("tea", "utf-16"), ("tea", "utf-16-be")])
def test_labels_in_another_encoding_are_refused(tmp_path, text, encoding):
    (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"labels.txt are not UTF-8 text: .*(can't decode|null bytes)"):
        run.read_labels(tmp_path / "labels.txt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--top", "0"], "at least 1"),
        (["--output", "model.onnx"], "must name a .npz file"),
        (["--output", "absent/out.npz"], "there is no folder absent"),
        (["--labels", "absent.txt"], "cannot read the labels"),
        (["--labels", "orange.png"], "not UTF-8"),
        (["--labels", "blank.txt"], "are empty"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_loaded(tmp_path, options, message):
    (tmp_path / "blank.txt").write_text("\n")
    with pytest.raises(InputError, match=message):
        command("absent.onnx", "a.npy", *options)


@pytest.mark.device
def test_outputs_are_summarised_and_saved(capsys):
    model = write_model(
        "(float[3] x, float[3] y) => (float[3] file, float[12] many)",
        "file = Sub(x, y) many = Concat<axis=0>(x, y, x, y)",
    )
    assert command(model, "y=a.npy", "b.npy", "--output", "out.npz") == 0
    printed = capsys.readouterr().out
    assert "file: float32 [3]  9 28 17\n" in printed
    assert "many: float32 [12]  min 1, mean 11, max 30\n" in printed
    with np.load("out.npz") as saved:
        np.testing.assert_equal(dict(saved), {"file": B - A, "many": np.concatenate([B, A, B, A])})


@pytest.mark.device
def test_values_that_are_not_finite_are_counted(capsys):
    np.save("x.npy", np.float32([np.nan, np.inf, *range(1, 11)]))
    command(write_model("(float[12] x) => (float[12] y)", "y = Neg(x)"), "x.npy")
    assert "min -10, mean -5.5, max -1, 2 NaN or infinite" in capsys.readouterr().out


@pytest.mark.device
def test_labels_rank_the_classes_or_are_said_not_to_fit(tmp_path, capsys):
    model = write_model("(float[3] x) => (float[3] y)", "y = Relu(x)")
    (tmp_path / "three.txt").write_text("ant\nbee\ncat\n")
    command(model, "b.npy", "--labels", "three.txt", "--top", 2)
    ranking = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert ranking == [["Best", "classes", "of", "y"], ["30.0000", "1", "bee"], ["20.0000", "2", "cat"]]
    (tmp_path / "two.txt").write_text("ant\nbee\n")
    with pytest.raises(InputError, match=r'2 labels, but no output has that many classes: "y" \[3\]'):
        command(model, "b.npy", "--labels", "two.txt")


@pytest.mark.device
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_mnist_reads_a_digit_from_a_jpeg(shared, tmp_path, capsys, precision):
    (tmp_path / "digits.txt").write_text("zero\none\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\n")
    options = ["--labels", "digits.txt", "--top", 1, "--precision", precision]
    command(shared / "data" / "opt-mnist.onnx", shared / "data" / "7.jpg", *options)
    assert capsys.readouterr().out.split()[-1] == "seven"
