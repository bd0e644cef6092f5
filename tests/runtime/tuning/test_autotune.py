"""The tuner's decisions. Plans really run and are really checked; only their times are scripted."""

import io
import sys
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

import vkinfer
from tests.support.models import make_model
from vkinfer.cli.main import main
from vkinfer.kernels.attention.flash import AttentionProblem
from vkinfer.kernels.matmul.tiled import TiledMatMul
from vkinfer.kernels.search_space import options
from vkinfer.runtime.tuning import autotune, trials
from vkinfer.runtime.tuning.progress import progress_bar
from vkinfer.runtime.tuning.trials import Trial

RNG = np.random.default_rng(0)
X, A, B = (RNG.standard_normal(shape, np.float32) for shape in [(12, 32), (32, 16), (16, 24)])
LAYERS = [
    make_node("MatMul", ["x", "a"], ["h"]),
    make_node("Relu", ["h"], ["r"]),
    make_node("MatMul", ["r", "b"], ["y"]),
]
MODEL = make_model(LAYERS, {"x": X}, constants={"a": A, "b": B})
FEEDS, Y = {"x": X}, np.maximum(X @ A, 0) @ B


@pytest.fixture(autouse=True)
def _brief(tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "TIMING_SECONDS", 0)
    monkeypatch.setattr(autotune, "options", lambda problem, traits: options(problem, traits)[:2])


def trial_of(session, feeds=FEEDS):
    return Trial(session.runner.function, *session.runner._bind_on_host(feeds))


def changed(defaults):
    """Return the K of each matmul for which a new session uses a tuned option, after checking the session's output."""
    session = vkinfer.InferenceSession(MODEL)
    np.testing.assert_allclose(session.run(None, FEEDS)[0], Y, atol=1e-4)
    return {problem.size_k for problem, option in trial_of(session).options.items() if option != defaults[problem]}


@pytest.fixture
def defaults(device):
    return trial_of(vkinfer.InferenceSession(MODEL)).options


@pytest.fixture
def script(monkeypatch, defaults):
    """Script the times: a candidate takes `shares[K]` of the default's time, and a changed plan takes `whole`."""

    def apply(shares, whole=0.5):
        def seconds(trial):
            return {key: 1 if taken == defaults[key] else shares[key.size_k] for key, taken in trial.options.items()}

        monkeypatch.setattr(Trial, "problem_seconds", seconds)
        monkeypatch.setattr(Trial, "whole_seconds", lambda trial: 1 if trial.options == defaults else whole)

    return apply


def test_only_clearly_faster_kernels_are_kept_and_later_sessions_use_them(script, defaults):
    script({32: 0.5, 16: 0.98})
    session = vkinfer.InferenceSession(MODEL, tune=True)
    np.testing.assert_allclose(session.run(None, FEEDS)[0], Y, atol=1e-4)
    assert changed(defaults) == {32}
    assert trial_of(session).options == trial_of(vkinfer.InferenceSession(MODEL)).options
    assert vkinfer.InferenceSession(MODEL).runner.autotune(FEEDS).problems == 0


def test_faster_kernels_that_do_not_speed_up_the_whole_run_are_dropped(script, defaults):
    script({32: 0.5, 16: 0.5}, whole=1.01)
    tuning = vkinfer.InferenceSession(MODEL).runner.autotune(FEEDS)
    assert (tuning.run_seconds, tuning.tuned_kernels, changed(defaults)) == ((1, 1.01), [], set())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda launch: replace(launch, params={**launch.params, "a_row_pitch": 0}),
        lambda launch: replace(launch, grid=(0, 1, 1)),
        lambda launch: replace(launch, grid=(1, 1 << 30, 1)),
    ],
    ids=["wrong", "idle", "refused by the device"],
)
def test_a_faulty_candidate_loses_and_does_not_take_the_others_along(script, defaults, monkeypatch, spoil):
    launch = TiledMatMul.launch

    def faulty(kernel, job, traits):
        is_victim = kernel.problem.size_k == 16 and kernel.tiles != defaults[kernel.problem]
        return spoil(launch(kernel, job, traits)) if is_victim else launch(kernel, job, traits)

    monkeypatch.setattr(TiledMatMul, "launch", faulty)
    script({32: 0.5, 16: 0.1})
    assert vkinfer.InferenceSession(MODEL).runner.autotune(FEEDS).refused > 0
    assert changed(defaults) == {32}


def test_outputs_that_cannot_check_a_candidate_give_a_warning_and_a_result(device):
    model = make_model([*LAYERS, make_node("ArgMax", ["y"], ["z"])], FEEDS, ["z"], {"a": A, "b": B})
    with pytest.warns(vkinfer.PerformanceWarning, match="cannot tune"):
        [labels] = vkinfer.InferenceSession(model, tune=True).run(None, FEEDS)
    np.testing.assert_array_equal(labels[0], Y.argmax(0))


def test_both_dispatches_of_a_split_k_matmul_count_towards_it(device, defaults, monkeypatch):
    default = trial_of(vkinfer.InferenceSession(MODEL))
    deep = next(problem for problem in defaults if problem.size_k == 32)
    split = default.with_options({deep: next(each for each in options(deep, device.traits) if each.splits > 1)})
    monkeypatch.setattr(vkinfer.gpu.Recording, "timings", lambda recording: [1, 10, 100])
    assert {problem.size_k: seconds for problem, seconds in split.problem_seconds().items()} == {32: 11, 16: 100}


def test_attention_is_timed_and_checked(device):
    feeds = {name: RNG.standard_normal((1, 2, 20, 8), np.float32) for name in "qkv"}
    session = vkinfer.InferenceSession(make_model([make_node("Attention", list("qkv"), ["y"])], feeds, opset=23))
    default = trial_of(session, feeds)
    [problem] = default.options
    assert isinstance(problem, AttentionProblem)
    other = next(each for each in options(problem, device.traits) if each != default.options[problem])
    assert default.with_options({problem: other}).options == {problem: other}
    tuning = session.runner.autotune(feeds, 1)
    assert (tuning.problems, tuning.timed, tuning.refused) == (1, 1, 0)


def test_the_command_tunes_anew_each_time(script, defaults, tmp_path, capsys):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    for shares, fastest in [({32: 0.5, 16: 1}, 32), ({32: 1, 16: 0.5}, 16)]:
        script(shares)
        assert main(["tune", str(tmp_path / "model.onnx"), "--shape", "12x32"]) == 0
        assert changed(defaults) == {fastest}
    text, errors = capsys.readouterr()
    assert ("matmul 12x16x32" in text, "matmul 12x24x16" in text, "Tuning" in errors) == (True, True, False)


def test_the_progress_bar_shows_on_a_terminal_and_is_wiped(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress_bar("Tuning", 2) as show:
        show(1)
    *_, half, wiped, rest = sys.stderr.getvalue().split("\r")
    assert (half, wiped, rest) == (f"Tuning [{'#' * 15}{'.' * 15}] 1/2", " " * len(half), "")
