"""`vkinfer profile` and `vkinfer bench`, the inputs that they make up, and VKINFER_DEBUG."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import vkinfer
from tests.support.models import make_model
from vkinfer.cli.made_up import make_up_feeds
from vkinfer.cli.main import main
from vkinfer.cli.outputs import difference
from vkinfer.onnx.ir.declarations import DeclaredType

AWKWARD = 'a"\n\x1b[2J</script>é'
MODEL = make_model(
    [
        make_node("MatMul", ["x", "w"], ["h"], name=AWKWARD),
        make_node("Relu", ["h"], ["r"], name="act"),
        make_node("Shape", ["r"], ["sizes"], name="sizes"),
        make_node("Reshape", ["r", "sizes"], ["y"]),
    ],
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 32])],
    constants={"w": np.random.default_rng(0).standard_normal((32, 16), np.float32)},
)
TOKENS = {
    "ids": DeclaredType("", TensorProto.INT64, ("batch", "length")),
    "mask": DeclaredType("", TensorProto.INT64, ("batch", "length")),
    "x": DeclaredType("", TensorProto.FLOAT16, ("length", None, 3)),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    return str(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("shapes", "dims", "tokens", "x"),
    [
        ([], [], (1, 64), (64, 64, 3)),
        ([], ["length=5", "batch=2"], (2, 5), (5, 64, 3)),
        (["x=7x2x3"], [], (1, 7), (7, 2, 3)),
    ],
)
def test_made_up_inputs_agree_on_named_axes(shapes, dims, tokens, x):
    feeds = make_up_feeds(TOKENS, shapes, dims)
    assert [(array.shape, array.dtype) for array in feeds.values()] == [(tokens, "i8"), (tokens, "i8"), (x, "f2")]
    assert feeds["mask"].all() and feeds["x"].std() > 0.5
    np.testing.assert_array_equal(feeds["x"], make_up_feeds(TOKENS, shapes, dims)["x"])


@pytest.mark.parametrize(
    ("axis", "size"),
    [
        ("past_sequence_length + sequence_length", 67),
        ("total_sequence_length", 67),
        ("past_sequence_length+1", 65),
        ("unknown + 1", 64),
        ("num_channels", 3),
    ],
)
def test_made_up_inputs_follow_the_names_of_axes(axis, size):
    names = {"first": axis, "ids": "sequence_length", "past": "past_sequence_length"}
    inputs = {name: DeclaredType("", TensorProto.INT64, (1, each)) for name, each in names.items()}
    assert make_up_feeds(inputs, dims=["sequence_length=3"])["first"].shape == (1, size)


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vkinfer {vkinfer.__version__}\n"


@pytest.mark.parametrize(
    ("shapes", "dims", "message"),
    [
        (["1x2"], [], 'names no input of the model, which has "ids", "mask", "x"'),
        ([], ["width=3"], 'names no free axis of the model, which has "batch", "length"'),
        (["x=1x-2"], [], "whole numbers"),
        ([], ["length=2x3"], "give one size"),
        ([], ["length=999999999999999999"], "do not fit in memory"),
    ],
)
def test_bad_sizes_are_named(shapes, dims, message):
    with pytest.raises(vkinfer.InputError, match=message):
        make_up_feeds(TOKENS, shapes, dims)


def test_a_profile_is_of_the_latest_run(device):
    session = vkinfer.InferenceSession(MODEL, profile=True)
    for rows in (4, 12):
        session.run(None, {"x": np.ones((rows, 32), np.float32)})
    profile = session.profile()
    [kernel] = profile.kernels
    assert kernel.nodes[:2] == (f'MatMul "{AWKWARD}"', 'Relu "act"')
    assert kernel.flops // (12 * 16 * 32) == 2
    assert kernel.nbytes == 4 * (12 * 32 + 32 * 16 + 12 * 16)
    assert [node.name for node in profile.host_nodes] == ['Shape "sizes"']


@pytest.mark.parametrize("asked", [False, True])
def test_a_profile_needs_the_option_and_a_run(device, asked):
    with pytest.raises(vkinfer.Error, match="profile=True, and run it"):
        vkinfer.InferenceSession(MODEL, profile=asked).profile()


def test_names_stay_text_in_the_table_and_the_trace(device, path, tmp_path, capsys):
    assert main(["profile", path, "--dim", "rows=12", "--no-fuse", "--trace", str(tmp_path / "trace.json")]) == 0
    text = capsys.readouterr().out
    assert all(line.isprintable() for line in text.split("\n"))
    for expected in ("x [12, 32]", r'a"\n\x1b[2J</script>é', 'Relu "act"', "1 Shape"):
        assert expected in text
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    matmul, relu, *_ = (event for event in events if event["ph"] == "X")
    assert (matmul["args"]["nodes"], relu["args"]["nodes"]) == ([f'MatMul "{AWKWARD}"'], ['Relu "act"'])
    assert relu["ts"] == matmul["dur"]
    assert [event["name"] for event in events if event["ph"] == "i"] == ['Shape "sizes"']


def test_a_shape_that_the_model_refuses_comes_with_advice(device, path, capsys):
    assert main(["profile", path, "--shape", "2x3"]) == 1
    assert "made up: give files" in capsys.readouterr().err


def test_bench_says_what_it_includes_and_how_far_float16_differs(device, path, capsys):
    assert main(["bench", path, "--precision", "float16", "--dim", "12", "--seconds", "0"]) == 0
    text = capsys.readouterr().out
    timed = re.findall(r"(float\d+), (transfers included|without transfers).* ms, the median of 5 runs", text)
    assert timed == [("float16", "transfers included"), ("float16", "without transfers")]
    assert 0 < float(re.search(r"y: at most \S+, which is (\S+) of", text)[1]) < 1e-2


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        ([1.0, 4.5], [1.0, 5.0], "at most 0.5, which is 1.0e-01 of its largest value"),
        ([np.inf, np.nan, 0.0], [1.0, np.nan, 0.0], "at most 0; 1 values differ and are NaN or infinite"),
        ([1, 2, 3], [1, 2, 4], "1 of 3 values differ"),
        ([1.0], [1.0, 2.0], "the shape is [1], not [2]"),
    ],
)
def test_differences_are_described(actual, expected, text):
    assert difference(np.array(actual), np.array(expected)).text == text


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_debug_trace_goes_to_stderr_when_asked_for(device, path, setting):
    command = [sys.executable, "-m", "vkinfer", "check", path, "--device", str(device.info.index)]
    environment = {**os.environ, "VKINFER_DEBUG": setting}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=True)
    verbs = set(re.findall(r"^vkinfer +[\d.]+ ms  (\w+)", done.stderr, re.MULTILINE))
    assert verbs >= {"limit", "allocate", "upload", "build", "launch", "finish"} if setting == "1" else not verbs
    assert "\x1b" not in done.stderr and "launch" not in done.stdout
