"""How the benchmark judges its figures, and the probes that need no peer."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from benchmarks.__main__ import models_at, runners_at, vkinfer_failed
from benchmarks.cases import TITLES, TUNED_MODELS, Case
from benchmarks.graphs import encoder
from benchmarks.probes import forest, int8
from benchmarks.probes.elementwise import chain
from benchmarks.probes.memory import graph_needs
from benchmarks.probes.throughput import our_gemm
from benchmarks.report import markdown
from benchmarks.results import Cell, Reading, Results
from benchmarks.runners import RUNNERS
from benchmarks.targets import outcomes
from benchmarks.timing import case_error
from tests.support.models import make_model


def timed(batch=1, **times):
    results = Results("machine", "torchscript")
    for runner, ms in times.items():
        for model in TUNED_MODELS:
            results.table(batch, TUNED_MODELS).put(runner.replace("_", "-"), model, Cell("ok", median_ms=ms))
    return results


def outcome(results, start):
    [found] = (each for each in outcomes(results) if each.target.startswith(start))
    return found.figure, found.result.replace("*", "")


def test_one_slow_model_misses_a_target_against_the_fastest_peer():
    results = timed(vkinfer_f16=1, webgpu_f32=9, ncnn_f16=6, torch_compile_f16=0.9)
    assert outcome(results, "f16, batch 1: 5x") == ("6.00x to 6.00x", "met")
    assert outcome(results, "f16, batch 1: at most") == ("geometric mean 1.11x", "met")
    assert outcome(results, "f16, batch 1: the further")[1] == "missed"
    assert outcome(results, "f16, batch 32: 5x") == ("", "not measured")
    results.table(1).put("ncnn-f16", "vit", Cell("ok", median_ms=4))
    assert outcome(results, "f16, batch 1: 5x") == ("4.00x to 6.00x; short on ViT-B/16 4.00x", "missed")


def test_a_lead_that_comes_from_copies_does_not_count_on_the_device():
    results = Results("machine", "torchscript")
    for batch in (1, 32):
        for runner, on_device in [("vkinfer-f16", 1), ("webgpu-graph-f16", 4), ("torch-compile-f16", 0.9)]:
            cell = Cell("ok", median_ms=1 if runner == "vkinfer-f16" else 9, on_device_ms=on_device)
            results.table(batch, ["vit"]).put(runner, "vit", cell)
    assert outcome(results, "f16, batch 1: 5x")[1].startswith("met")
    assert outcome(results, "Each of all")[0].endswith("short on ViT-B/16 4.00x")
    assert outcome(results, "The first nine") == ("geometric mean 1.11x", "missed (1 of 9 models compared)")


def test_our_failure_is_a_miss_and_a_peers_is_a_gap():
    results = timed(vkinfer_f32=1, webgpu_f32=9, ncnn_f16=2)
    results.table(1).put("webgpu-f32", "bert", Cell("failed", "crashed"))
    assert outcome(results, "f32, batch 1: 3x")[1] == "met (8 of 9 models compared)"
    assert not vkinfer_failed(results)
    results.table(1).put("vkinfer-f32", "unet", Cell("wrong", "error"))
    assert outcome(results, "f32, batch 1: 3x")[1] == "missed"
    assert vkinfer_failed(results)


def test_one_slow_or_large_form_misses_the_int8_target():
    values = {f"{form}_{unit}": 1 for form in int8.FORMS for unit in ("ms", "mb")} | {"float_ms": 2, "float_mb": 4}
    every = {f"{name}_{key}": x for name in int8.NETWORKS for key, x in values.items()}
    for changed, result in [({}, "met"), ({"QDQ_ms": 2.1}, "missed"), ({"dynamic_mb": 1.3}, "missed")]:
        results = timed()
        results.readings = {"int8/vkinfer-f32": Reading(every | {f"resnet18_{key}": x for key, x in changed.items()})}
        assert outcome(results, "int8, ResNet-18")[1] == result


@pytest.mark.device
def test_the_int8_probe_measures_every_form():
    values = int8.against_float(0.01, {"x": int8.Network("", lambda: encoder(1, 64, 2), (1, 20, 64))}).values
    assert all(values[f"x_{form}_ms"] > 0 and values[f"x_{form}_mb"] < values["x_float_mb"] / 2 for form in int8.FORMS)


def test_probes_are_judged():
    results = timed()
    results.readings = {
        "gemm/vkinfer-f16": Reading({"tflops": 390}),
        "gemm/torch-compile-f16": Reading({"tflops": 600}),
        "gemm/vkinfer-f32": Reading(failure="wrong output"),
        "first-result/vkinfer-f32": Reading({"cold_s": 3, "warm_s": 1}),
        "first-result/webgpu-f32": Reading({"cold_s": 2, "warm_s": 2}),
        "new-length/vkinfer-f16": Reading({"cold_median_ms": 9, "cold_worst_ms": 12, "cold_pipelines": 1}),
        "new-length/vkinfer-f32": Reading({"cold_median_ms": 9, "cold_worst_ms": 12, "cold_pipelines": 0}),
    }
    judged = [each.result.strip("*") for each in outcomes(results) if each.result != "not measured"]
    assert judged == ["met", "missed", "missed", "met", "missed", "met"]
    assert "gemm/vkinfer-f32 failed: wrong output" in markdown(results)


def test_a_later_run_of_vkinfer_alone_joins_the_saved_peers(tmp_path):
    timed(32, vkinfer_f16=4, webgpu_f16=10).save(tmp_path / "all.json")
    results = Results.load(tmp_path / "all.json")
    assert outcome(results, "f16, batch 32: 5x")[1] == "missed"
    results.update(timed(32, vkinfer_f16=1))
    assert outcome(results, "f16, batch 32: 5x")[1] == "met"
    assert "merged with a separate run" in markdown(results)


def test_large_batches_run_only_what_a_target_needs_unless_asked():
    assert runners_at(32, ["ours", "ncnn-f16"]) == ["vkinfer-f16", "ncnn-f16"]
    assert "vkinfer-f32" in runners_at(1, ["ours"])
    assert models_at(32, ["all,yolo"]) == [*TUNED_MODELS, "yolo"]
    assert models_at(1, ["all"]) == list(TITLES)


def test_models_without_figures_are_gaps_in_the_report():
    results = timed()
    table = results.table(1, TITLES)
    for model in TUNED_MODELS:
        table.put("vkinfer-f16", model, Cell("ok", median_ms=2, on_device_ms=0.8))
        table.put("torch-compile-f16", model, Cell("ok", median_ms=2, on_device_ms=1))
    assert outcome(results, "All models, f16") == ("geometric mean 0.800x", "met (9 of 16 models compared)")
    assert "0.800x |  |  |  |  |  |  |  | 0.800x (9 of 16)" in markdown(results)
    table.put("vkinfer-f16", "swin", Cell("ok", median_ms=2, on_device_ms=1.4))
    table.put("torch-compile-f16", "swin", Cell("ok", median_ms=2, on_device_ms=1))
    figure, result = outcome(results, "All models, f16")
    assert figure.endswith("slow on Swin-T 1.40x") and result.startswith("missed")


def test_the_last_row_of_a_large_batch_is_checked(tmp_path):
    case, output = Case("vit", 32, tmp_path, "torchscript"), np.arange(64.0).reshape(32, 2)
    case.file("reference.npy").parent.mkdir()
    np.save(case.file("reference.npy"), output[case.checked_rows])
    assert case_error(output, case) == 0
    output[-1] = 0
    assert case_error(output, case) == 1


def test_the_peak_of_activations_counts_what_a_skip_keeps_alive():
    nodes = [
        make_node("Identity", ["w"], ["v"]),
        make_node("MatMul", ["x", "v"], ["a"]),
        make_node("Relu", ["a"], ["b"]),
        make_node("Add", ["b", "x"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 5]) for name in "xy")
    model = make_model(nodes, [x], [y], {"w": np.ones((5, 5), np.float32)})
    assert graph_needs(model, {"x": np.ones((2, 5), np.float32)}) == (100, 3 * 40)


@pytest.mark.parametrize("runner", ["vkinfer-f32", "vkinfer-f16"])
def test_the_gemm_probe_checks_its_product(device, runner):
    assert 0 < our_gemm(RUNNERS[runner], 0, side=64).values["error"] < 2e-3


def test_the_chain_is_judged_against_the_fastest_copy(device):
    results, reading = timed(), chain(0, size=4096)
    assert reading.values["copy_gb_per_s"] == max(reading.values[f"{way}_gb_per_s"] for way in ("transfer", "kernel"))
    for ours, expected in [(790, "missed"), (810, "met")]:
        results.readings["chain/vkinfer-f32"] = Reading({"gb_per_s": ours, "copy_gb_per_s": 1000})
        assert outcome(results, "Ten jitted")[1] == expected
    results.readings["chain/torch-graph-f32"] = Reading({"copy_gb_per_s": 1100})
    assert outcome(results, "Ten jitted") == ("73.6%: 810 GB/s against 1100 for the fastest copy, by CUDA", "missed")


def test_a_training_step_is_judged_against_eager_with_the_graph_beside_it():
    results = timed()
    results.readings["train/vkinfer-f32"] = Reading({"us": 200})
    assert outcome(results, "A LeNet-5") == ("200 µs", "not measured")
    results.readings["train/torch-graph-f32"] = Reading({"eager_us": 800, "graph_us": 150})
    assert outcome(results, "A LeNet-5") == ("4.00x: 200 µs against 800, and 150 as a CUDA graph", "met")
    results.readings["train/vkinfer-f32"] = Reading({"us": 300})
    assert outcome(results, "A LeNet-5")[1] == "missed"


def test_the_forest_is_judged_only_at_its_full_size():
    full = {"trees": forest.TREES, "rows": forest.ROWS, "ms": 10, "onnxruntime_ms": 51}
    for changed, result in [({}, "met"), ({"ms": 11}, "missed"), ({"rows": 2000}, "not measured")]:
        results = timed()
        results.readings = {"forest/vkinfer-f32": Reading(full | changed)}
        assert outcome(results, "A forest")[1] == result


@pytest.mark.device
def test_the_forest_probe_checks_and_times_both_runtimes():
    values = forest.against_onnxruntime(0.01).values
    assert values["error"] <= 1e-5 < min(values["ms"], values["onnxruntime_ms"])
